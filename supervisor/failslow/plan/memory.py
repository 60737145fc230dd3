"""How many layers and micro-batches fit, judged from the memory that ranks have really used."""

import numpy as np

from failslow.plan.costs import Limits
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

# The rest is left for fragmentation.
USABLE_SHARE_OF_FREE = 0.9
UNLIMITED = 1 << 30


class Memory:
    """All of a rank's use is taken to grow with its layers and with its activations in flight.

    That overstates the need, since part of the use is fixed, so a plan that passes fits. Stage I
    of P holds up to P - I micro-batches' activations, so stages are never judged by one another.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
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
        in_flight = self._in_flight(plan)
        old_used, old_in_flight = self._seen.get(plan.layers, (np.nan, in_flight))
        # Use that was seen with a fuller pipeline says more, and a peak is not forgotten.
        newer = known & ((in_flight >= old_in_flight) | np.isnan(old_used))
        self._seen[plan.layers] = (
            np.where(newer, np.fmax(used, old_used), old_used),
            np.where(newer, in_flight, old_in_flight),
        )

    def ran_out(self, before: Plan, tried: Plan) -> None:
        """Nothing says which rank ran out, so every part that grew is capped."""
        caps, old, new = self._layer_caps, before.layers, tried.layers
        if old == new:
            caps, old, new = self._micro_batch_caps, before.micro_batches, tried.micro_batches
        if len(old) == len(new) == len(caps):
            grew = np.greater(new, old)
            caps[grew] = np.minimum(caps, np.array(new) - 1)[grew]

    def limits(self, plan: Plan, slots: np.ndarray) -> Limits:
        """The plan in force is always within them."""
        topology = self._topology
        most = sum(plan.micro_batches) - topology.dp + 1
        fullest = np.minimum(topology.pp - self._stage, most)
        fitting = np.full(topology.world_size, np.nan)
        for layers, (used, in_flight) in self._seen.items():
            growth = self._capacity[slots] / (used * np.maximum(fullest / in_flight, 1))
            # Fewer layers are not assumed to free anything.
            growth[growth < 1] = 0
            fitting = np.fmax(fitting, np.floor(np.array(layers)[self._stage] * growth))
        grid = np.nan_to_num(fitting, nan=UNLIMITED).clip(max=UNLIMITED)
        grid = grid.reshape(topology.pp, topology.dp, topology.shards).min(axis=2).astype(int)

        layers_now, counts_now = np.array(plan.layers), np.array(plan.micro_batches)
        filling = counts_now < (topology.pp - np.arange(topology.pp))[:, None]
        no_room = (filling & (grid < layers_now[:, None])).any(axis=0)
        return Limits(
            np.maximum(np.minimum(grid.min(axis=1), self._layer_caps), layers_now),
            np.where(no_room, counts_now, np.maximum(self._micro_batch_caps, counts_now)),
        )

    def needs(self, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's use under the plan in force, and each slot's capacity. NaN is unknown."""
        unknown = np.full(self._topology.world_size, np.nan)
        return self._seen.get(plan.layers, (unknown,))[0], self._capacity

    def _in_flight(self, plan: Plan) -> np.ndarray:
        counts = np.array(plan.micro_batches)[self._replica]
        return np.minimum(self._topology.pp - self._stage, counts)
