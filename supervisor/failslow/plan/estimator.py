"""Builds the cost model from the steps of a running job."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from failslow.measure.cost import amount_of_data, device_cost
from failslow.measure.device_ids import DeviceIds
from failslow.measure.host_noise import HostNoise
from failslow.measure.layer_parts import PartWeights, part_ms
from failslow.measure.speed_drift import (
    AVERAGE_ERROR,
    AVERAGED_SAMPLES,
    MAX_SERIES,
    averaged,
    jitter_of,
)
from failslow.measure.step import Step, arrived_late, sampled_ms
from failslow.plan.costs import by_chunk, by_stage
from failslow.plan.level_filter import Level, LevelFilter
from failslow.plan.links import Traffic, link_costs
from failslow.plan.memory import Memory
from failslow.plan.model import CostModel, slots_of
from failslow.plan.workload import Workload
from failslow.topology.split import Plan

TINY_MS = 1e-6


class Estimator:
    """`observe` only stores a few vectors; the work is in `model`, which a healthy job skips."""

    def __init__(self, workload: Workload, noisy_host: bool = True) -> None:
        self.workload, self.topology = workload, workload.topology
        self.device_ids = DeviceIds()
        self.memory = Memory(workload)
        self.traffic: deque[Traffic] = deque(maxlen=3)
        """The latest steps with traffic rows under the plan in force."""
        # Costs are kept by device id, and read by slot.
        self._costs = LevelFilter()
        self._recent_costs: deque[tuple[int, np.ndarray]] = deque(maxlen=AVERAGED_SAMPLES)
        self._level: Level | None = None
        self._end_layers, self._optimizer_layers = LevelFilter(), LevelFilter()
        self._forward_share, self._data_ms = LevelFilter(), LevelFilter()
        self._weights = PartWeights(self.topology, workload.layer_kinds, workload.rules.together)
        self._weighted = False
        self._step_ms, self._sampled_step_ms = LevelFilter(), LevelFilter()
        self._host_noise = HostNoise(noisy_host)
        self._adopt(Plan())

    @property
    def samples(self) -> int:
        """Steps that the model can be calibrated on, under the plan in force."""
        return len(self._calibration())

    def observe(self, step: Step) -> None:
        self._level = None
        replanned = self.device_ids.follow(step.devices) or step.plan != self._plan
        if replanned:
            self._adopt(step.plan)
        if not step.routine or not 0 < step.time_ms < np.inf:
            return
        self._step_ms.add(np.array([step.time_ms]))
        if step.traffic is not None and len(step.traffic):
            self.traffic.append(Traffic(self.topology, step))
        if step.ranks is not None and not (replanned and arrived_late(step.ranks)):
            self._observe_ranks(step.ranks, step)

    def model(self) -> CostModel:
        """Needs at least one sample."""
        size = self.topology.world_size
        slots, step = self._slot_level(), self._calibration().level(1)
        weights = self._weights.of_layers if self._weighted else None
        loads = np.array([self._full.layers])
        loads = loads if weights is None else by_chunk(weights, loads)
        passes = np.outer(by_stage(loads, self.topology.pp), self._full.micro_batches)
        return CostModel(
            self.workload,
            _pooled(slots),
            weights,
            np.nan_to_num(self._end_layers.level(size).value),
            np.nan_to_num(self._optimizer_layers.level(size).value),
            float(np.nan_to_num(self._forward_share.level(1).value[0], nan=1 / 3)),
            float(np.nan_to_num(self._data_ms.level(1).value[0])),
            link_costs(self.traffic, passes),
            measured_ms=float(step.value[0]),
            measured_error=float(step.error[0]),
            error=float(slots.error.max() if len(self._costs) else step.error[0]),
            jitter=self._jitter(),
        ).calibrated(self._plan)

    def lasting(self, present: CostModel, slow_since: Mapping[int, int]) -> CostModel:
        """The model to plan with. A plan outlasts a phase of drift, so it is made for averages.

        A slot in `slow_since` is averaged from that step on.
        """
        drift = self._host_noise.drift()
        if not drift:
            return present
        level = self._slot_level()
        steps, costs = zip(*reversed(self._recent_costs), strict=True)
        first_steps = np.zeros(len(level.value))
        first_steps[list(slow_since)] = list(slow_since.values())
        samples = np.array([self.device_ids.by_slot(each) for each in costs])
        value = averaged(level.value, samples, np.array(steps)[:, None] >= first_steps, drift)
        slots = replace(level, value=value, error=np.hypot(level.error, AVERAGE_ERROR * drift))
        model = replace(present, slot_ms=_pooled(slots), error=float(slots.error.max()))
        return replace(model, measured_ms=model.predict(self._plan))

    def moving(self, slots: Collection[int]) -> bool:
        """Whether they are all between two speeds, as in the step in which a fault ends."""
        return bool(slots and self._slot_level().moving[list(slots)].all())

    def _slot_level(self) -> Level:
        if self._level is None:
            self._level = self._costs.level(self.topology.world_size, self.device_ids.by_slot)
        return self._level

    def _jitter(self) -> float:
        recent = [self.device_ids.by_slot(each)[:MAX_SERIES] for _, each in self._recent_costs]
        return jitter_of(np.array(recent))

    def _calibration(self) -> LevelFilter:
        # Step times must come from the same steps as the compute times, or one would lag.
        return self._sampled_step_ms if len(self._costs) else self._step_ms

    def _adopt(self, plan: Plan) -> None:
        topology = self.topology
        self._plan, self._full = plan, self.workload.completed(plan)
        self._slots = slots_of(plan, topology)
        layers = topology.layers_by_stage(self._full.layers)
        self._layers = np.repeat(layers, topology.shards * topology.dp).clip(1)
        self._counts = np.tile(
            np.repeat(self._full.micro_batches, topology.shards), topology.pp
        ).clip(1)
        self._step_ms.clear()
        self._sampled_step_ms.clear()
        self.traffic.clear()

    def _observe_ranks(self, rows: np.ndarray, step: Step) -> None:
        size = self.topology.world_size
        inside = (rows["rank"] >= 0) & (rows["rank"] < size)
        rows = rows if inside.all() else rows[inside]
        # A slice copies several times faster than an index.
        whole = np.array_equal(rows["rank"], np.arange(size))
        ranks = slice(None) if whole else rows["rank"]

        def column(name: str) -> np.ndarray:
            values = np.full(size, np.nan)
            values[ranks] = rows[name]
            values[np.isinf(values)] = np.nan
            return values

        used, free = column("memory_used_mb"), column("memory_free_mb")
        self.memory.observe(self._full, self._slots, used, free)

        step = replace(step, plan=self._full)
        if self.workload.layer_kinds:
            amounts = amount_of_data(step, rows, self.topology, per_token=False)
            self._weights.add(self._full.layers, rows, amounts)
        cost = device_cost(step, rows, self.topology, weights=self._weights)
        if np.isnan(cost.ms).all():
            return
        self._weighted = cost.weighted
        rank_ms = np.full(size, np.nan)
        rank_ms[ranks] = cost.ms
        slot_ms = np.empty(size, np.float32)
        slot_ms[self._slots] = rank_ms
        costs = self.device_ids.by_id(slot_ms)
        self._costs.add(costs)
        self._recent_costs.append((step.step, costs))
        self._host_noise.add_costs(costs)
        unit_ms = self._counts * rank_ms
        in_layers = self._layers.astype(float)
        if cost.weighted:
            in_layers[ranks] = part_ms(rows).sum(axis=1) / unit_ms[ranks]
        self._end_layers.add(np.maximum(column("compute_ms") / unit_ms - in_layers, 0))
        self._optimizer_layers.add(column("optimizer_ms") / self._layers / rank_ms)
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
