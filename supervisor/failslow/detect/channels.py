"""Turns traffic rows into one transfer time for each group or pair of devices that talks."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from failslow.measure.stats import slots_of
from failslow.measure.step import Clock, Communicator, Step
from failslow.topology.split import Plan

_KINDS = {"tp": 1, "pp": 2, "dp": 3, "other": 4}
_PAIR = 5


def scramble(values: np.ndarray) -> np.ndarray:
    """Hash integers, so that a sum of hashes names a set of them."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return mixed ^ (mixed >> np.uint64(29))


@dataclass(frozen=True)
class Channels:
    """Parallel arrays, with an entry for each channel whose members all reported."""

    key: np.ndarray
    """The same for the same devices in the same role, whatever their ranks or generation."""
    role: np.ndarray
    """The same for channels that do the same work."""
    transfer_ms: np.ndarray
    least_total_ms: np.ndarray
    calls: np.ndarray
    call_bytes: np.ndarray
    on_device: np.ndarray
    _communicator: np.ndarray
    _ends: np.ndarray
    _communicators: Mapping[int, Communicator]

    def ranks(self, index: int) -> tuple[int, ...]:
        """A channel's members, in ring order."""
        if self._ends[index, 1] >= 0:
            return tuple(sorted(self._ends[index].tolist()))
        return self._communicators[int(self._communicator[index])].ranks


class ChannelReader:
    """Keeps the communicators as arrays, which it builds again only when they change."""

    def __init__(self) -> None:
        self._communicators: Mapping[int, Communicator] = {}
        self._placement: tuple[int, ...] = ()
        self._ids = self._sizes = self._starts = self._members = np.zeros(0, np.int64)
        self._kinds = self._hashes = self._ids

    def _index(self, communicators: Mapping[int, Communicator], plan: Plan) -> None:
        self._communicators, self._placement = communicators, plan.placement
        ids = sorted(key for key, group in communicators.items() if group.ranks)
        groups = [communicators[key] for key in ids]
        self._ids = np.array(ids, np.uint64)
        self._sizes = np.array([len(group.ranks) for group in groups], np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        self._kinds = np.array([_KINDS[group.kind] for group in groups], np.int64)
        self._members = np.array([rank for group in groups for rank in group.ranks], np.int64)
        if ids:
            self._hashes = np.add.reduceat(scramble(slots_of(plan, self._members)), self._starts)

    def read(self, step: Step, rows: np.ndarray) -> Channels | None:
        if (
            step.communicators is not self._communicators
            or len(step.communicators) != len(self._ids)
            or step.plan.placement != self._placement
        ):
            self._index(step.communicators, step.plan)
        if not len(self._ids):
            return None
        group = np.searchsorted(self._ids, rows["communicator"]).clip(max=len(self._ids) - 1)
        usable = (self._ids[group] == rows["communicator"]) & (rows["peer"] < self._sizes[group])
        usable &= (self._sizes[group] > 1) & (rows["quickest_ms"] >= 0) & (rows["calls"] > 0)
        rows, group = rows[usable], group[usable]
        if not len(rows):
            return None
        paired = rows["peer"] >= 0
        peers = np.where(paired, self._members[self._starts[group] + rows["peer"].clip(0)], -1)
        pair_hashes = scramble(slots_of(step.plan, rows["rank"]))
        pair_hashes += scramble(slots_of(step.plan, peers))
        kinds = np.where(paired, _PAIR, self._kinds[group]) * 4 + rows["clock"]
        keys = scramble(np.where(paired, pair_hashes, self._hashes[group]) + kinds.astype("u8"))
        identity = keys + scramble(group)
        order = np.argsort(identity)
        starts = np.flatnonzero(np.r_[True, identity[order][1:] != identity[order][:-1]])
        first = order[starts]
        members = np.where(paired, 2, self._sizes[group])[first]
        volume = np.maximum.reduceat(rows["bytes"][order], starts)
        # A missing member may be the one that came last, and the others' times are then waits.
        whole = np.flatnonzero(np.diff(np.r_[starts, len(order)]) == members)
        # Of several communicators over the same devices, the busiest tells the most.
        whole = whole[np.argsort(volume[whole], kind="stable")[::-1]]
        kept = whole[np.unique(keys[first[whole]], return_index=True)[1]]
        if not len(kept):
            return None
        chosen = first[kept]
        calls = np.maximum.reduceat(rows["calls"][order], starts)[kept]
        call_bytes = np.maximum(volume[kept] / calls, 1)
        size_class = np.round(np.log2(call_bytes) * 8).astype(np.int64)
        return Channels(
            key=keys[chosen],
            role=(members[kept] * 1024 + size_class) * 32 + kinds[chosen],
            transfer_ms=np.minimum.reduceat(rows["quickest_ms"][order], starts)[kept].clip(1e-3),
            least_total_ms=np.minimum.reduceat(rows["total_ms"][order], starts)[kept],
            calls=calls,
            call_bytes=call_bytes,
            on_device=rows["clock"][chosen] == Clock.DEVICE,
            _communicator=rows["communicator"][chosen],
            _ends=np.stack([rows["rank"][chosen], peers[chosen]], axis=1),
            _communicators=step.communicators,
        )
