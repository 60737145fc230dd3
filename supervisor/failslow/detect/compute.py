"""Decides which slow devices may be named, and which a hardware test must look at first."""

from collections import deque

import numpy as np

from failslow.detect.devices import DeviceWatch, SlowDevice
from failslow.detect.evidence import lasting, symptoms
from failslow.detect.finding import MAX_NAMED, Finding
from failslow.detect.hardware import HardwareVerdict, shard_groups
from failslow.detect.lateness import LatenessWatch
from failslow.measure.cost import own_ms, work_from_waits
from failslow.measure.host_noise import HostNoise
from failslow.measure.layer_parts import PartWeights
from failslow.measure.stats import ranks_by_slot
from failslow.measure.step import Clock, HardwareResult, Step, arrived_late, sampled_ms
from failslow.topology.layout import Topology
from failslow.topology.split import Plan


class Sampler:
    """Gathers one row for each rank: a slow GPU may report its sampled times a step late."""

    def __init__(self) -> None:
        self._partial: np.ndarray | None = None
        self._plan: Plan | None = None

    def take(self, step: Step) -> np.ndarray | None:
        """Rows with a compute time, once every rank has one or some rank has a second."""
        earlier, self._plan = self._plan or step.plan, step.plan
        if step.ranks is None:
            return None
        if earlier is not step.plan and earlier != step.plan and arrived_late(step.ranks):
            self._partial = None
            return None
        rows = step.ranks[np.isfinite(step.ranks["compute_ms"]) & (step.ranks["compute_ms"] > 0)]
        if not len(rows):
            return None
        partial, self._partial = self._partial, None
        if partial is not None and len(rows) < len(step.ranks):
            if np.isin(rows["rank"], partial["rank"]).any():
                self._partial = rows
                return partial
            rows = np.concatenate([partial, rows])
            rows = rows[np.argsort(rows["rank"])]
        if len(rows) >= len(step.ranks):
            return rows
        self._partial = rows
        return None


def _rows_from_waits(step: Step) -> np.ndarray | None:
    if step.ranks is None:
        return None
    clocks = np.zeros(0) if step.traffic is None else step.traffic["clock"]
    if len(clocks) and not (clocks == Clock.BLOCKING).any():
        return None
    rows = work_from_waits(step, step.ranks)
    return rows if len(rows) > 1 and rows["wait_ms"].any() else None


def _collects_garbage(rows: np.ndarray, rank: int, device: SlowDevice) -> bool:
    """Whether the collector's pauses, in every recent step, are most of what the rank loses."""
    own = rows[rows["rank"] == rank]
    return bool((own["gc_ms"] > own_ms(own) * (1 - 1 / device.factor) / 2).any())


class ComputeCause:
    def __init__(
        self, topology: Topology, can_test: bool, host_noise: HostNoise, weights: PartWeights
    ) -> None:
        self.devices = DeviceWatch(topology, host_noise, weights)
        self.lateness = LatenessWatch(topology)
        self.doubtful: list[int] = []
        """Ranks that look slow but are not named until they have been tested."""
        self._topology = topology
        self._can_test = can_test
        self._has_hooks = False
        self._rows: np.ndarray | None = None
        self._recent: deque[np.ndarray] = deque(maxlen=3)
        self._tested: dict[int, tuple[str, ...]] = {}
        self._cleared: set[int] = set()
        self._symptoms: dict[int, list[str]] = {}

    def add(self, step: Step, rows: np.ndarray | None, slowed: bool) -> None:
        self._has_hooks |= rows is not None
        if not self._has_hooks:
            rows = _rows_from_waits(step)
        if rows is not None:
            self._rows = rows
            self._recent.append(rows)
            self.devices.add(step, rows)
        if step.traffic is not None:
            kernels = step.traffic[step.traffic["clock"] == Clock.DEVICE]
            if len(kernels):
                self.lateness.add(step, kernels, slowed)

    def take_result(self, result: HardwareResult, verdict: HardwareVerdict, plan: Plan) -> None:
        shards = self._topology.shards
        groups = {rank // shards for rank in verdict.slow_ranks}
        groups |= {a // shards for a, b in verdict.slow_pairs if a // shards == b // shards}
        for rank in result.matmul_ms:
            slot = plan.slot_of(rank)
            device = self.devices.slow.get(slot)
            if device is None or slot in self._tested:
                continue
            if rank in verdict.slow_ranks:
                self._tested[slot] = tuple(s for s in verdict.evidence if f"rank {rank} " in s)
            elif rank // shards in groups:
                self._cleared.add(slot)
            elif device.always and not device.has_stage_peers:
                self.devices.excuse(slot)
            else:
                self._tested[slot] = ()

    def finding(self, step: Step) -> Finding | None:
        slow, late = self.devices.slow, self.lateness.late
        self._cleared &= slow.keys()
        self._tested = {slot: text for slot, text in self._tested.items() if slot in slow}
        self._symptoms = {slot: text for slot, text in self._symptoms.items() if slot in slow}
        self.doubtful = []
        if self._rows is None:
            return self._from_kernels(step.plan) if late else None
        if not slow:
            return None
        ranks = ranks_by_slot(step.plan, list(slow))
        shards, slow_ranks = self._topology.shards, set(ranks.values())
        late_groups = {ranks[slot] // shards for slot in late if slot in ranks}
        steady = lasting(self._recent)
        named: dict[int, int] = {}
        for slot, rank in sorted(ranks.items(), key=lambda item: item[1]):
            if len(named) < MAX_NAMED:
                found = symptoms(steady, rank, slow[slot].host_ms)
                self._symptoms[slot] = found or self._symptoms.get(slot, [])
            # Waits inside a CUDA graph or a fused kernel cannot be taken out of a layer's time.
            whole_group = any(map(slow_ranks.issuperset, shard_groups(self._topology, rank)))
            if slot in self._cleared or (
                whole_group and rank // shards in late_groups and slot not in late
            ):
                continue
            if _collects_garbage(steady, rank, slow[slot]):
                continue
            # One stage's layers may simply be heavier than another's.
            only_other_stages = slow[slot].always and not slow[slot].has_stage_peers
            proven = slot in self._tested or slot in late or self._symptoms.get(slot)
            if self._can_test and (whole_group or only_other_stages) and not proven:
                self.doubtful.append(rank)
            else:
                named[slot] = rank
        if not named:
            return None
        evidence: list[str] = []
        for slot, rank in list(named.items())[:MAX_NAMED]:
            evidence.append(self._sentence(rank, slow[slot]))
            evidence += [*self._symptoms.get(slot, ()), *self._tested.get(slot, ())]
        return Finding(
            "compute",
            min(slow[slot].first_step for slot in named),
            tuple(named.values()),
            tuple(evidence),
            self._avoidable(step, self._rows, named),
        )

    @staticmethod
    def _sentence(rank: int, device: SlowDevice) -> str:
        standard = "its peers, and has from the start" if device.always else "it did before"
        return (
            f"For the same work, rank {rank} takes {device.factor:.2f} times as long as {standard}."
        )

    def _avoidable(self, step: Step, rows: np.ndarray, named: dict[int, int]) -> float:
        """How much the longest own time would shrink with the slow devices at full speed."""
        if not all(self.devices.slow[slot].always for slot in named):
            return 0.0
        factors = np.ones(max(rows["rank"].max(), *named.values()) + 1)
        factors[list(named.values())] = [self.devices.slow[slot].factor for slot in named]
        compute = own_ms(rows)
        saved_ms = compute.max() - (compute / factors[rows["rank"]]).max()
        return float(saved_ms / max(sampled_ms(step, rows), compute.max()))

    def _from_kernels(self, plan: Plan) -> Finding | None:
        late = self.lateness.late
        ranks = ranks_by_slot(plan, list(late))
        if not ranks:
            return None
        evidence = [
            f"Rank {rank} comes last to its collectives: the others' kernels wait "
            f"{late[slot].late_ms:.0f} ms a step longer than its own."
            for slot, rank in list(ranks.items())[:MAX_NAMED]
        ]
        return Finding(
            "compute",
            min(device.first_step for device in late.values()),
            tuple(sorted(ranks.values())),
            tuple(evidence),
            min(0.9, max(device.share for device in late.values())),
        )
