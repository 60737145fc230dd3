"""Finds channels whose transfers have become slow: even the member that came last waits long."""

from dataclasses import dataclass

import numpy as np

from failslow.detect.channels import ChannelReader
from failslow.measure.stats import group_low_median
from failslow.measure.step import Step

# Kernel times come in short windows, but are far steadier than a host's.
HOST_SAMPLES, DEVICE_SAMPLES = 5, 2
MIN_RISE = 0.12
# Channels in the same role may cross different hardware, so peers are a loose standard.
PEER_RISE = np.log(1.5)
# A channel matters when its extra time is this share of a step.
MIN_SHARE = 0.03
MEMORY_STEPS = 200

_CHANNEL = np.dtype(
    [
        ("key", "<u8"),
        ("samples", "<i4"),
        ("usual", "<f4"),
        ("noise", "<f4"),
        ("call_bytes", "<f4"),
        ("first", "<f4", HOST_SAMPLES),
        ("slow_for", "<i4"),
        ("normal_for", "<i4"),
        ("since", "<i8"),
        ("seen", "<i8"),
    ]
)


@dataclass(frozen=True)
class SlowChannel:
    key: int
    ranks: tuple[int, ...]
    first_step: int
    transfer_ms: float
    usual_ms: float
    has_history: bool
    """False when only other channels in the same role show it to be slow."""


class TransferWatch:
    def __init__(self) -> None:
        self.slow: list[SlowChannel] = []
        """The channels that were slow in the latest step with timed traffic."""
        self._reader = ChannelReader()
        self._state = np.zeros(0, _CHANNEL)
        self._samples = 0

    def is_normal(self, key: int) -> bool | None:
        """Whether a channel is as quick as it used to be; None if it has no fresh times."""
        index = int(np.searchsorted(self._state["key"], np.uint64(key)))
        if index == len(self._state):
            return None
        channel = self._state[index]
        if channel["key"] != key or channel["seen"] != self._samples:
            return None
        return bool(channel["normal_for"] >= 3)

    def add(self, step: Step, rows: np.ndarray, healthy: bool) -> None:
        """`healthy` says that this step may serve as a standard for channels that have none."""
        self._samples += 1
        self.slow = []
        channels = self._reader.read(step, rows)
        if channels is None:
            return
        where = self._locate(channels.key)
        state = self._state[where]
        value = np.log(channels.transfer_ms)
        needed = np.where(channels.on_device, DEVICE_SAMPLES, HOST_SAMPLES)
        known = state["samples"] >= needed
        # A larger message may take longer in proportion; a smaller one may be no quicker.
        growth = np.log(np.maximum(1, channels.call_bytes / np.maximum(state["call_bytes"], 1)))
        peers, _ = group_low_median(value, channels.role)
        usual = np.where(known, state["usual"] + growth, peers)
        threshold = np.where(known, np.maximum(MIN_RISE, 3 * state["noise"]), PEER_RISE)
        rise = value - usual
        extra_ms = (channels.transfer_ms - np.exp(usual)) * channels.calls
        share = np.minimum(extra_ms, channels.least_total_ms) / step.time_ms
        slow = (rise > threshold) & (share > MIN_SHARE)
        normal = (rise < threshold / 2) | (share < MIN_SHARE / 3)
        state["since"][slow & (state["slow_for"] == 0)] = step.step
        state["slow_for"] = (state["slow_for"] + 1) * slow
        state["normal_for"] = (state["normal_for"] + 1) * normal
        state["seen"] = self._samples

        settled = known & ~slow
        change = np.clip(rise, -1, threshold)[settled]
        rate = 1 / np.minimum(state["samples"][settled] + 1, MEMORY_STEPS)
        state["usual"][settled] += change * rate
        state["noise"][settled] += (np.abs(change) * 1.25 - state["noise"][settled]) * rate
        state["samples"][settled] += 1
        if healthy:
            self._learn_start(state, ~known, value, channels.call_bytes)
        self._state[where] = state
        self.slow = [
            SlowChannel(
                int(channels.key[index]),
                channels.ranks(index),
                int(state["since"][index]),
                float(channels.transfer_ms[index]),
                float(np.exp(usual[index])),
                bool(known[index]),
            )
            for index in np.flatnonzero(state["slow_for"] >= needed).tolist()
        ]

    @staticmethod
    def _learn_start(
        state: np.ndarray, new: np.ndarray, value: np.ndarray, call_bytes: np.ndarray
    ) -> None:
        for count in np.unique(state["samples"][new]):
            these = new & (state["samples"] == count)
            state["first"][these, count] = value[these]
            first = np.sort(state["first"][these, : count + 1], axis=1)
            state["usual"][these] = first[:, count // 2]
            state["noise"][these] = np.median(np.abs(first - first[:, [count // 2]]), axis=1) * 1.5
        state["call_bytes"][new] = call_bytes[new]
        state["samples"][new] += 1

    def _locate(self, keys: np.ndarray) -> np.ndarray:
        where = np.searchsorted(self._state["key"], keys)
        if where.max() < len(self._state) and (self._state["key"][where] == keys).all():
            return where
        fresh = np.setdiff1d(keys, self._state["key"])
        added = np.zeros(len(fresh), _CHANNEL)
        added["key"] = fresh
        # Channels of earlier placements are kept, as the job may return to one, but not forever.
        self._state["seen"][np.isin(self._state["key"], keys)] = self._samples
        newest = np.argsort(self._state["seen"])[-max(1024, 4 * len(keys)) :]
        state = np.concatenate([self._state[newest], added])
        self._state = state[np.argsort(state["key"])]
        return np.searchsorted(self._state["key"], keys)
