"""Find out which remedies a job would take, so that advice names no other."""

import contextlib
from collections.abc import Iterator

from failslow.config.job import Job
from failslow.control.changes import preparation
from failslow.control.nodes.membership import NodeMembership
from failslow.control.state import ControllerState
from failslow.errors import Refusal
from failslow.protocol.capabilities import TrainerInfo
from failslow.protocol.requests import Request
from failslow.topology.split import Plan, ShiftLimits


def accepted_commands(
    job: Job, state: ControllerState, membership: NodeMembership, now: float
) -> tuple[str, ...]:
    """A sample of each remedy goes through the checks that an operator's request would meet."""
    nodes = [status for status in membership.statuses() if status]
    if not state.trainer_info or len(nodes) < job.nnodes:
        return ()
    accepted, spares = [], len(membership.spares(now))
    for command, request in _samples(state.plan, state.trainer_info):
        with contextlib.suppress(Refusal):
            preparation.prepare(job, state, request, nodes, spares)
            accepted.append(command)
    return tuple(accepted)


def _samples(plan: Plan, trainer_info: TrainerInfo) -> Iterator[tuple[str, Request]]:
    if counts := _other_counts(plan.micro_batches, trainer_info.shift_limits):
        yield "rebalance", Request(action="rebalance", change=Plan(micro_batches=counts))
    if counts := _other_counts(plan.layers, ShiftLimits()):
        yield "repartition", Request(action="repartition", change=Plan(layers=counts))
    if (slots := tuple(map(plan.slot_of, range(trainer_info.topology.world_size))))[1:]:
        yield "reassign", Request(action="reassign", change=Plan(placement=slots[::-1]))
    yield "drain", Request(action="replace", nodes=(0,))


def _other_counts(counts: tuple[int, ...], limits: ShiftLimits) -> tuple[int, ...] | None:
    """With work moved from the busiest holder to the least busy, if the limits allow any."""
    blocks = counts[:: limits.together]
    # A stage that the script leaves empty stays so.
    holders = [index for index, count in enumerate(blocks) if count]
    if len(holders) < 2:
        return None
    least, *_, most = sorted(holders, key=blocks.__getitem__)
    for amount in range(1, limits.group + 1):
        change = {least: amount, most: -amount}
        moved = tuple(n + change.get(i // limits.together, 0) for i, n in enumerate(counts))
        if all(limits.allows(new) for new, old in zip(moved, counts, strict=True) if old):
            return moved
    return None
