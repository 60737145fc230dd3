"""What stays the same in a job, whatever the plan."""

from dataclasses import dataclass, field, replace

from failslow.plan.interleaved import Schedule
from failslow.topology.layout import Topology
from failslow.topology.split import Plan, ShiftLimits


@dataclass(frozen=True)
class Workload:
    topology: Topology
    shift_limits: ShiftLimits = field(default_factory=ShiftLimits)
    """As the trainer gave them."""
    layer_kinds: tuple[str, ...] = ()
    """As in `TrainerInfo`."""
    micro_batches: int = field(default=0, compare=False)
    """Of all replicas, if known. The plan of a job that takes no shifts does not count them."""

    @property
    def rules(self) -> ShiftLimits:
        """With what the topology implies, which a trainer that takes no shifts need not say."""
        topology, given = self.topology, self.shift_limits
        together = max(given.together, topology.ep // topology.shards)
        least = max(given.least, topology.pp if topology.chunks > 1 else 1)
        group = max(given.group, least if topology.chunks > 1 else 1)
        return ShiftLimits(1 if topology.dp % together else together, least, group)

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.topology.pp, self.topology.chunks, self.rules.group)

    def completed(self, plan: Plan) -> Plan:
        """Where the job has not said: equal chunks and a well-filled pipeline."""
        topology = self.topology
        chunks = topology.pp * topology.chunks
        if len(plan.layers) != chunks:
            plan = replace(plan, layers=(1,) * chunks)
        if len(plan.micro_batches) != topology.dp:
            each = self.micro_batches // topology.dp or 4 * max(topology.pp, self.rules.group)
            plan = replace(plan, micro_batches=(each,) * topology.dp)
        return plan
