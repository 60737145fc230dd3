"""Builds the cost model from the steps of a running job."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from failslow.measure.step import Step, arrived_late, sampled_ms
from failslow.plan.links import Traffic, link_costs
from failslow.plan.memory import Memory
from failslow.plan.model import Model, completed, slots_of
from failslow.plan.speed_drift import SpeedDrift
from failslow.plan.track import Level, Track
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

TINY_MS = 1e-6


class Estimator:
    """`observe` only stores a few vectors; the work is in `model`, which a healthy job skips."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.memory = Memory(topology)
        self.traffic: deque[Traffic] = deque(maxlen=3)
        """The latest steps with traffic rows under the plan in force."""
        self._slot_ms, self._end_layers, self._optimizer_layers = Track(), Track(), Track()
        self._forward_share, self._data_ms = Track(), Track()
        self._step_ms, self._sampled_step_ms = Track(), Track()
        self._drift = SpeedDrift()
        self._adopt(Plan())

    @property
    def samples(self) -> int:
        """Steps that the model can be calibrated on, under the plan in force."""
        return len(self._calibration())

    def observe(self, step: Step) -> None:
        replanned = step.plan != self._plan
        if replanned:
            self._adopt(step.plan)
        if not step.routine or not 0 < step.time_ms < np.inf:
            return
        self._step_ms.add(np.array([step.time_ms]))
        if step.traffic is not None and len(step.traffic):
            self.traffic.append(Traffic(self.topology, step))
        if step.ranks is not None and not (replanned and arrived_late(step.ranks)):
            self._observe_ranks(step.ranks, step)

    def forget_devices(self) -> None:
        """For when slots have been given other hardware."""
        self._slot_ms.clear()
        self._drift.clear()
        self._adopt(self._plan)

    def model(self) -> Model:
        """Needs at least one sample."""
        size = self.topology.world_size
        slots, step = self._slot_ms.level(size), self._calibration().level(1)
        passes = np.outer(self._full.layers, self._full.micro_batches)
        return Model(
            self.topology,
            _pooled(slots),
            np.nan_to_num(self._end_layers.level(size).value),
            np.nan_to_num(self._optimizer_layers.level(size).value),
            float(np.nan_to_num(self._forward_share.level(1).value[0], nan=1 / 3)),
            float(np.nan_to_num(self._data_ms.level(1).value[0])),
            link_costs(self.traffic, passes),
            measured_ms=float(step.value[0]),
            measured_error=float(step.error[0]),
            error=float(slots.error.max() if len(self._slot_ms) else step.error[0]),
        ).calibrated(self._plan)

    def lasting(self, present: Model, slow_since: Mapping[int, int]) -> Model:
        """The model to plan with: where speeds drift, it has their averages."""
        slots = self._drift.averaged(self._slot_ms.level(self.topology.world_size), slow_since)
        if slots is None:
            return present
        averaged = replace(present, slot_ms=_pooled(slots), error=float(slots.error.max()))
        return replace(averaged, measured_ms=averaged.predict(self._plan))

    def moving(self, slots: Collection[int]) -> bool:
        """Whether they are all between two speeds, as in the step in which a fault ends."""
        size = self.topology.world_size
        return bool(slots and self._slot_ms.level(size).moving[list(slots)].all())

    def _calibration(self) -> Track:
        # Step times must come from the same steps as the compute times, or one would lag.
        return self._sampled_step_ms if len(self._slot_ms) else self._step_ms

    def _adopt(self, plan: Plan) -> None:
        topology = self.topology
        self._plan, self._full = plan, completed(plan, topology)
        self._slots = slots_of(plan, topology)
        self._layers = np.repeat(self._full.layers, topology.shards * topology.dp)
        self._counts = np.tile(np.repeat(self._full.micro_batches, topology.shards), topology.pp)
        self._step_ms.clear()
        self._sampled_step_ms.clear()
        self.traffic.clear()

    def _observe_ranks(self, rows: np.ndarray, step: Step) -> None:
        size = self.topology.world_size
        inside = (rows["rank"] >= 0) & (rows["rank"] < size)
        rows = rows if inside.all() else rows[inside]

        def column(name: str) -> np.ndarray:
            values = np.full(size, np.nan)
            values[rows["rank"]] = rows[name]
            values[np.isinf(values)] = np.nan
            return values

        used, free = column("memory_used_mb"), column("memory_free_mb")
        self.memory.observe(self._full, self._slots, used, free)

        compute, in_layers = column("compute_ms"), column("layer_ms")
        in_layers = np.where(in_layers > 0, in_layers, compute)
        measured = (in_layers > 0) & (self._layers > 0) & (self._counts > 0)
        if not measured.any():
            return
        layers, counts = np.maximum(self._layers, 1), np.maximum(self._counts, 1)
        rank_ms = np.where(measured, in_layers, np.nan) / (layers * counts)
        slot_ms = np.empty(size)
        slot_ms[self._slots] = rank_ms
        self._slot_ms.add(slot_ms)
        self._drift.add(step.step, slot_ms)
        self._end_layers.add(np.maximum(compute - in_layers, 0) / counts / rank_ms)
        self._optimizer_layers.add(column("optimizer_ms") / layers / rank_ms)
        self._sampled_step_ms.add(np.array([sampled_ms(step, rows)]))
        self._data_ms.add(np.fmax.reduce(column("data_ms"), keepdims=True))
        forward, backward = column("forward_ms"), column("backward_ms")
        both = forward + backward > 0
        if both.any():
            share = forward[both].sum() / (forward + backward)[both].sum()
            self._forward_share.add(np.array([share]))


def _pooled(slots: Level) -> np.ndarray:
    """Slots that cannot be told from the usual one share a value, so no plan chases noise."""
    known = slots.value > 0
    if not known.any():
        return np.full(len(known), TINY_MS)
    usual = np.quantile(slots.value[known], 0.5, method="lower")
    alike = known & (np.abs(slots.value / usual - 1) <= np.minimum(4 * slots.error, 0.25))
    return np.where(alike | ~known, slots.value[alike].mean(), slots.value)
