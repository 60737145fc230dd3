"""Finds devices that compute slowly, from each rank's own time per layer and micro-batch.

State is kept by device id, so it survives restarts, changes of plan and changes of slot.
Costs are logarithms.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass

import numpy as np

from failslow.detect import own_time
from failslow.measure.cost import amount_of_data, device_cost
from failslow.measure.host_noise import HostNoise
from failslow.measure.layer_parts import PartWeights
from failslow.measure.stats import (
    MAD_TO_SIGMA,
    group_low_median,
    low_median,
    places_of,
    slots_of,
)
from failslow.measure.step import Step
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

WINDOWS = (5, 10, 30)
SHORTEST, LONGEST = WINDOWS[0], WINDOWS[-1]
MIN_RISE = 0.09
MIN_REMAINDER = 0.05
# Healthy devices of one model differ by a few percent.
PEER_ALLOWANCE = 0.04
MEMORY_STEPS = 500

_SLOT = np.dtype(
    [
        ("samples", "<i8"),
        ("usual", "<f8"),
        ("last_cost", "<f4"),
        *HostNoise.FIELDS,
        *own_time.FIELDS,
        # What a slow device's excess was when a change of plan made its old cost meaningless.
        ("carried", "<f4"),
        ("first_costs", "<f4", SHORTEST),
        ("rises", "<f4", LONGEST),
        ("steps", "<i8", LONGEST),
    ]
)


@dataclass
class SlowDevice:
    first_step: int
    factor: float
    """Its cost over its healthy cost."""
    always: bool
    """It has never been seen faster, so only its peers show that it is slow."""
    has_stage_peers: bool
    contended: bool
    host_ms: float = 0.0
    """How long its own code holds its peers up in a step, where that is much of the fault."""


class DeviceWatch:
    def __init__(self, topology: Topology, host_noise: HostNoise, weights: PartWeights) -> None:
        self.slow: dict[int, SlowDevice] = {}
        self.suspects: set[int] = set()
        """Devices that are slow, or have been for too few steps to say."""
        self.common_rise = 0.0
        """How much slower than usual the typical device is."""
        self._host_noise = host_noise
        self._topology, self._weights = topology, weights
        self._own_time = own_time.OwnTime(topology)
        # Ids may have gaps. Those never seen share the first row, which stays blank.
        self._state = np.zeros(1, _SLOT)
        self._row_of = np.zeros(0, np.int32)
        self._excused: set[int] = set()
        self._absent: set[int] = set()
        self._plan: Plan | None = None
        self._by_layer = False
        self._noise = self._reach = 0.0
        self._jitters: deque[float] = deque(maxlen=100)
        self._last_common = 0.0
        self._samples = 0

    def excuse(self, slot: int) -> None:
        """Accept this device's cost as normal: a test showed that its work is heavier."""
        self._excused.add(slot)
        self._recover(slot)

    def add(self, step: Step, rows: np.ndarray) -> None:
        """Take the rows of the ranks whose compute time was measured in this step."""
        slots = slots_of(step.plan, rows["rank"])
        own_rows = self._rows_for(slots)
        # A fault that strikes one kind of layer must not become that kind's cost.
        if not (self.suspects and self._weights.learned):
            amounts = amount_of_data(step, rows, self._topology, per_token=True)
            self._weights.add(step.plan.layers, rows, amounts)
        cost_ms, by_layer, weighted = device_cost(step, rows, self._topology, True, self._weights)
        self._follow_plan(step.plan, by_layer)
        stages = places_of(self._topology, rows["rank"])[0]
        state = self._state[own_rows]
        learning = state["samples"] < SHORTEST
        cost = np.log(self._own_time.cost_ms(step, rows, cost_ms, state, learning))
        self._learn_start(state, cost)
        expected, has_peers = self._expected(state, stages, slots, step.plan, weighted)
        rise = cost - expected
        # Among a few ranks one spike moves the median, so a common rise must last two steps.
        common = max(0.0, low_median(rise))
        self.common_rise, self._last_common = min(common, self._last_common), common
        # And where most ranks have become quicker, one that has not is slow.
        rise -= self.common_rise + min(0.0, -low_median(-rise))
        luck = self._host_noise.add_waits(rows, state, cost)
        # A rank that was named for a taken core has not recovered just because others queue too.
        luck[np.isin(slots, [slot for slot, device in self.slow.items() if device.contended])] = 0
        rise -= np.clip(rise, 0, luck)
        self._record(state, step.step, cost, rise, expected)
        if state["samples"].max() > SHORTEST:
            self._judge(state, slots, expected, has_peers)
        self._learn(state, slots, cost)
        self._state[own_rows] = state
        last_costs = np.exp(self._state["last_cost"], dtype=float)[self._row_of]
        self._host_noise.add_costs(last_costs, [*self.slow, *self._absent])
        self._reach = self._host_noise.reach()
        for slot in [slot for slot, device in self.slow.items() if device.factor <= 1]:
            self._recover(slot)

    def _rows_for(self, slots: np.ndarray) -> np.ndarray:
        if (more := slots.max() + 1 - len(self._row_of)) > 0:
            self._row_of = np.pad(self._row_of, (0, more))
        if len(new := slots[self._row_of[slots] == 0]):
            self._row_of[new] = len(self._state) + np.arange(len(new))
            self._state = np.concatenate([self._state, np.zeros(len(new), _SLOT)])
        return self._row_of[slots]

    def _follow_plan(self, plan: Plan, by_layer: bool) -> None:
        old, self._plan = self._plan, plan
        if old is None:
            self._by_layer = by_layer
            return
        moved = old.placement != plan.placement
        if moved or old.layers != plan.layers:
            self._state["usual_optimizer"] = np.nan
        if moved:
            present = plan.placement or range(len(old.placement))
            self._absent = set(range(len(self._row_of))).difference(present)
            for slot in self._absent & self.slow.keys():
                self._recover(slot)
        # Without layer times, the embedding and the loss blur the cost of a layer.
        blurred = not by_layer and self._topology.pp > 1
        if by_layer != self._by_layer or (blurred and old.layers != plan.layers):
            self._start_afresh(np.arange(len(self._row_of)))
        elif blurred and moved:
            ranks = np.arange(len(plan.placement or old.placement))
            before, now = slots_of(old, ranks), slots_of(plan, ranks)
            self._start_afresh(now[(now != before) & (now < len(self._row_of))])
        self._by_layer = by_layer

    def _start_afresh(self, slots: np.ndarray) -> None:
        self._state[self._row_of[slots]] = 0
        for slot in self.slow.keys() & slots.tolist():
            self._state["carried"][self._row_of[slot]] = math.log(self.slow[slot].factor)

    def _learn_start(self, state: np.ndarray, cost: np.ndarray) -> None:
        for count in np.unique(state["samples"][state["samples"] < SHORTEST]):
            new = state["samples"] == count
            state["first_costs"][new, count] = cost[new]
            first = np.median(state["first_costs"][new, : count + 1], axis=1)
            state["usual"][new] = first - state["carried"][new]

    def _expected(
        self, state: np.ndarray, stages: np.ndarray, slots: np.ndarray, plan: Plan, weighted: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The better of a device's own past and its peers'."""
        usual = state["usual"]
        peers, sizes = group_low_median(usual, stages)
        if weighted:
            related = self._weights.related(plan.layers)[stages]
            peers = np.where(sizes > 1, peers, group_low_median(usual, related)[0])
        elif self._by_layer and plan.layers:
            peers = np.where(sizes > 1, peers, low_median(usual))
        expected = np.minimum(usual, peers + PEER_ALLOWANCE)
        if self._excused:
            expected = np.where(np.isin(slots, list(self._excused)), usual, expected)
        return expected, sizes > 1

    def _record(
        self, state: np.ndarray, step: int, cost: np.ndarray, rise: np.ndarray, expected: np.ndarray
    ) -> None:
        self._samples += 1
        seen = state["samples"] > 0
        if seen.any():
            self._jitters.append(float(np.median(np.abs(cost - state["last_cost"])[seen])))
            self._noise = statistics.median(self._jitters) * MAD_TO_SIGMA / math.sqrt(2)
        state["last_cost"] = cost
        state["samples"] += 1
        for name, latest in (("rises", rise), ("steps", step)):
            state[name][:, :-1] = state[name][:, 1:]
            state[name][:, -1] = latest
        # The first rises were measured against a baseline of fewer steps.
        ready = state["samples"] == SHORTEST
        state["rises"][ready, -SHORTEST:] = np.minimum(
            state["rises"][ready, -SHORTEST:], (state["first_costs"] - expected[:, None])[ready]
        )

    def _judge(
        self, state: np.ndarray, slots: np.ndarray, expected: np.ndarray, has_peers: np.ndarray
    ) -> None:
        rises, samples = state["rises"], state["samples"]
        # The more devices there are, the further the unluckiest of them strays.
        errors = (4 + math.sqrt(math.log(len(slots)) / 2)) * (1 + 3 / self._samples)
        contended = state["contended_for"] >= SHORTEST
        score, reach = np.zeros(len(slots)), self._reach
        for window in WINDOWS:
            ordered = np.sort(rises[:, -window:], axis=1)
            error = self._noise * np.sqrt(1.5 / window + 1 / np.minimum(samples, MEMORY_STEPS))
            threshold = np.maximum(max(MIN_RISE, reach), errors * error)
            threshold[contended] = 2 * MIN_RISE
            # Most of a window must be slow, and all of the shortest: spikes come in clusters.
            quick = ordered[:, 0 if window == SHORTEST else window // 4]
            sustained = np.minimum(ordered[:, (window - 1) // 2], 2 * quick)
            score = np.maximum(score, (samples > window) * sustained / threshold)
        latest = np.median(rises[:, -SHORTEST:], axis=1)
        score[latest < MIN_REMAINDER] = 0
        known = np.isin(slots, list(self.slow))
        # Devices that slowed together are named together, though noise delays some.
        bar = 0.8 if (score[~known] >= 1).any() else 1
        for index in np.flatnonzero((score >= bar) & ~known):
            gains = np.cumsum(np.minimum(rises[index, ::-1], latest[index]) - latest[index] / 2)
            length = min(int(gains.argmax()) + 1, samples[index])
            always = state["usual"][index] - expected[index] > latest[index] / 2
            if always:
                length = min(samples[index], LONGEST)
            self.slow[int(slots[index])] = SlowDevice(
                int(state["steps"][index, -length]),
                math.exp(latest[index]),
                bool(always),
                bool(has_peers[index]),
                bool(contended[index]),
            )
        window = SHORTEST if self._noise < MIN_REMAINDER else 8
        for index in np.flatnonzero(known & (samples > SHORTEST)):
            device = self.slow[int(slots[index])]
            excess = math.log(device.factor)
            level = max(MIN_REMAINDER, min(1.5 * self._noise, excess / 2))
            # Once a taken core is free again, what is left must be a fault in its own right.
            device.contended |= bool(contended[index])
            level = max(level, reach * (1 if device.contended else 0.6))
            if np.sort(rises[index, -window:])[-2 - window // 8] < level and not contended[index]:
                device.factor = 1.0
            elif latest[index] > level:
                device.factor = math.exp(excess + (latest[index] - excess) / 4)
        for index in np.flatnonzero(np.isin(slots, list(self.slow))):
            device = self.slow[int(slots[index])]
            device.host_ms = own_time.host_delay_ms(state[index], device.factor)
        rising = rises[:, -2:].min(axis=1) > max(MIN_RISE, self._noise)
        rising |= latest > max(MIN_RISE, 1.5 * self._noise)
        self.suspects = {*slots[rising | (state["contended_for"] > 1)].tolist(), *self.slow}

    def _learn(self, state: np.ndarray, slots: np.ndarray, cost: np.ndarray) -> None:
        reach = max(0.02, 2 * self._noise)
        # A cost may fall quickly, as warm-up ends, but it is let up only within the noise.
        change = np.clip(cost - state["usual"], -max(0.2, reach), reach)
        frozen = (change > 0) & np.isin(slots, list(self.suspects))
        frozen |= state["samples"] <= SHORTEST
        state["usual"] += ~frozen * change / np.minimum(state["samples"], MEMORY_STEPS)

    def _recover(self, slot: int) -> None:
        self.slow.pop(slot, None)
        self.suspects.discard(slot)
        self._state["rises"][self._row_of[slot]] = 0
