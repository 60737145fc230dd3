"""How many layers and micro-batches fit, judged from the memory that ranks have really used."""

from functools import partial

import numpy as np

from failslow.measure.layer_parts import ATTENTION, DENSE, parts_of
from failslow.plan.costs import Limits, by_chunk, by_stage
from failslow.plan.interleaved import in_flight
from failslow.plan.workload import Workload
from failslow.topology.split import Plan

# The rest is left for fragmentation.
USABLE_SHARE_OF_FREE = 0.9
UNLIMITED = 1 << 30
# A stage that has no layer of a kind says nothing of its size, so it needs much room for one.
NONE_COUNTS_AS = 0.25


class Memory:
    """All of a rank's use is taken to grow with its layers and with its activations in flight.

    That overstates the need, since part of the use is fixed, so a plan that passes fits. Stage I
    of P holds up to P - I micro-batches' activations, so stages are never judged by one another.
    Under virtual stages it holds more, and most of them in its first chunk. Where layers differ,
    any one kind might hold most of the memory, so each must fit on its own.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._topology = topology = workload.topology
        stages = range(topology.pp)
        # The micro-batches that fill each stage.
        self._depth: np.ndarray = topology.pp - np.array(stages)
        if topology.chunks > 1:
            self._depth = np.array([workload.schedule.warm_up(each) + 1 for each in stages])
            self._depth = self._depth / topology.chunks
        self._too_large: list[tuple[int, ...]] = []
        self._stage = np.arange(topology.world_size) // (topology.shards * topology.dp)
        self._replica = np.arange(topology.world_size) // topology.shards % topology.dp
        self._capacity = np.full(topology.world_size, np.nan)
        # For each layer split that has run: every rank's use, and its activations in flight.
        self._seen: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}
        self._layer_caps = np.full(topology.pp, UNLIMITED)
        self._micro_batch_caps = np.full(topology.dp, UNLIMITED)

    def observe(self, plan: Plan, slots: np.ndarray, used: np.ndarray, free: np.ndarray) -> None:
        capacity = used + USABLE_SHARE_OF_FREE * free
        known = np.isfinite(capacity) & (used > 0)
        if not known.any():
            return
        self._capacity[slots[known]] = capacity[known]
        held = self._in_flight(plan)
        old_used, old_held = self._seen.get(plan.layers, (np.nan, held))
        # Use that was seen with a fuller pipeline says more, and a peak is not forgotten.
        newer = known & ((held >= old_held) | np.isnan(old_used))
        self._seen[plan.layers] = (
            np.where(newer, np.fmax(used, old_used), old_used),
            np.where(newer, held, old_held),
        )

    def ran_out(self, before: Plan, tried: Plan) -> None:
        """Nothing says which rank ran out, so every part that grew is capped."""
        caps, old, new = self._micro_batch_caps, before.micro_batches, tried.micro_batches
        if before.layers != tried.layers:
            self._too_large.append(tried.layers)
            caps = self._layer_caps
            old, new = map(self._topology.layers_by_stage, (before.layers, tried.layers))
        if len(old) == len(new) == len(caps):
            grew = np.greater(new, old)
            caps[grew] = np.minimum(caps, np.array(new) - 1)[grew]

    def limits(self, plan: Plan, slots: np.ndarray) -> Limits:
        """The plan in force is always within them."""
        topology = self._topology
        most = sum(plan.micro_batches) - topology.dp + 1
        fullest = np.minimum(self._depth[self._stage], most)
        fitting = np.full(topology.world_size, np.nan)
        growths = {}
        for layers, (used, held) in self._seen.items():
            growth = self._capacity[slots] / (used * np.maximum(fullest / held, 1))
            growths[layers] = np.fmin.reduce(growth.reshape(topology.pp, -1), axis=1)
            # Fewer layers are not assumed to free anything.
            growth[growth < 1] = 0
            totals = np.array(topology.layers_by_stage(layers))
            fitting = np.fmax(fitting, np.floor(totals[self._stage] * growth))
        grid = np.nan_to_num(fitting, nan=UNLIMITED).clip(max=UNLIMITED)
        grid = grid.reshape(topology.pp, topology.dp, topology.shards).min(axis=2).astype(int)

        layers_now = np.array(topology.layers_by_stage(plan.layers))
        counts_now = np.array(plan.micro_batches)
        filling = counts_now < self._depth[:, None]
        alike = topology.chunks == 1 and not self._workload.layer_kinds
        no_room = (filling & (grid < layers_now[:, None])).any(axis=0)
        return Limits(
            np.maximum(np.minimum(grid.min(axis=1), self._layer_caps), layers_now),
            np.where(no_room, counts_now, np.maximum(self._micro_batch_caps, counts_now)),
            None if alike else partial(self._fit, plan.layers, growths),
        )

    def needs(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's use under the plan in force, and each slot's capacity. NaN is unknown."""
        unknown = np.full(self._topology.world_size, np.nan)
        return self._seen.get(plan.layers, (unknown,))[0], self._capacity

    def _in_flight(self, plan: Plan) -> np.ndarray:
        counts = np.array(plan.micro_batches)[self._replica]
        return np.minimum(self._depth[self._stage], counts)

    def _fit(
        self, now: tuple[int, ...], growths: dict[tuple[int, ...], np.ndarray], splits: np.ndarray
    ) -> np.ndarray:
        """A stage fits if no demand on it has grown by more than its room, since some split ran."""
        demands = self._demands(splits)
        fits = np.asarray((demands <= self._demands(np.array([now]))).all(axis=2)) | (not growths)
        for layers, growth in growths.items():
            seen = self._demands(np.array([layers])).clip(NONE_COUNTS_AS)
            fits |= (growth >= 1) & (demands <= seen * growth[:, None]).all(axis=2)
            fits |= np.isnan(growth)
        fitting = np.asarray(fits.all(axis=1))
        for layers in set(self._too_large) - {now}:
            fitting &= (splits != layers).any(axis=1)
        return fitting

    def _demands(self, splits: np.ndarray) -> np.ndarray:
        """Each kind of part, and its activations at their peak, as [split, stage, demand]."""
        stages, schedule = self._topology.pp, self._workload.schedule
        demands = []
        for counts in self._counts(splits):
            demands.append(by_stage(counts, stages))
            if schedule.chunks > 1:
                held = (counts[:, at::stages] @ in_flight(schedule, at).T for at in range(stages))
                demands.append(np.transpose([each.max(axis=1) for each in held]))
        return np.stack(demands, axis=2)

    def _counts(self, splits: np.ndarray) -> list[np.ndarray]:
        """A [split, chunk] for each kind of part."""
        parts = parts_of(self._workload.layer_kinds)
        if len(parts) != splits[0].sum():
            return [splits]
        counted = parts.sum(axis=0) > 0
        # A dense transformer layer is no larger than one with experts, and attention counts both.
        counted[DENSE] &= not parts[:, ATTENTION].all()
        return [by_chunk(each, splits) for each in parts.T[counted]]
