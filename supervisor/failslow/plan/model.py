"""The job's costs at one moment, able to predict the step time of any plan."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from failslow.plan.costs import Costs
from failslow.plan.jitter import waiting_ms
from failslow.plan.links import LinkCosts
from failslow.plan.workload import Workload
from failslow.topology.layout import Topology
from failslow.topology.split import Plan


def slots_of(plan: Plan, topology: Topology) -> np.ndarray:
    return np.array(plan.placement) if plan.placement else np.arange(topology.world_size)


@dataclass(frozen=True)
class CostModel:
    workload: Workload
    slot_ms: np.ndarray
    """One layer of weight 1 and one micro-batch on each slot."""
    layer_weights: np.ndarray | None
    end_layers: np.ndarray
    """Each rank's embedding or loss, in units of its slot's layer time."""
    optimizer_layers: np.ndarray
    """Each rank's update of one layer, in the same units."""
    forward_share: float
    data_ms: float
    links: LinkCosts
    measured_ms: float
    """The step time of the plan in force."""
    measured_error: float
    """Its standard error, as a share of it."""
    error: float
    """The standard error of a prediction, as a share of it."""
    scale: float = 1.0
    overhead_ms: float = 0.0
    jitter: float = 0.0
    """How much a device's speed varies from step to step, as a share of it."""

    def costs(self, plan: Plan) -> Costs:
        topology = self.workload.topology
        rank_ms = self.slot_ms[slots_of(plan, topology)]

        def slowest_member(values: np.ndarray) -> np.ndarray:
            return values.reshape(topology.pp, topology.dp, topology.shards).max(axis=2)

        return Costs(
            slowest_member(rank_ms) + self.links.tensor_ms,
            slowest_member(rank_ms * self.end_layers),
            self.links.hop_ms,
            slowest_member(rank_ms * self.optimizer_layers),
            self.forward_share,
            self.layer_weights,
            topology.chunks,
            self.workload.rules,
        )

    def predict(self, plan: Plan) -> float:
        plan = self.workload.completed(plan)
        costs = self.costs(plan)
        work_ms = costs.step_ms(plan.layers, plan.micro_batches)
        work_ms += waiting_ms(costs.busy_ms(plan.layers, plan.micro_batches), self.jitter)
        return self.scale * (work_ms + self.data_ms + self.links.gradient_ms) + self.overhead_ms

    def calibrated(self, plan: Plan) -> "CostModel":
        """Time that the parts do not explain is a fixed overhead; an excess is scaled away."""
        parts_ms = replace(self, scale=1.0, overhead_ms=0.0).predict(plan)
        return replace(
            self,
            scale=min(self.measured_ms / parts_ms, 1.0),
            overhead_ms=max(self.measured_ms - parts_ms, 0.0),
        )

    def healed(self, slots: Collection[int]) -> "CostModel":
        """As it would be if these slots ran like the others."""
        others = np.delete(self.slot_ms, list(slots))
        usual_ms = np.median(others) if len(others) else self.slot_ms.min()
        slot_ms = self.slot_ms.copy()
        slot_ms[list(slots)] = np.minimum(slot_ms[list(slots)], usual_ms)
        return replace(self, slot_ms=slot_ms)
