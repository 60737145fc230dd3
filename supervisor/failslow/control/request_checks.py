"""Check a request against what the job can take."""

from collections.abc import Sequence

from failslow.errors import Refusal
from failslow.protocol.actions import Remedy
from failslow.protocol.capabilities import TrainerInfo
from failslow.protocol.requests import Request
from failslow.topology.split import Plan


def _check_counts(new: Sequence[int], old: Sequence[int], unit: str, holder: str) -> None:
    if not old:
        raise Refusal(f"This job's {unit} cannot be moved, as failslow has no hooks for them")
    if len(new) != len(old):
        raise Refusal(f"{list(new)} has {len(new)} entries, but the job has {len(old)} {holder}(s)")
    if min(new) < 1:
        raise Refusal(f"{list(new)} leaves a {holder} empty: each needs at least one of the {unit}")
    if sum(new) != sum(old):
        raise Refusal(f"{list(new)} adds up to {sum(new)} {unit}, but the job has {sum(old)}")


def check(request: Request, plan: Plan, trainer_info: TrainerInfo) -> None:
    """Refuse what this trainer could never take."""
    change, needs = request.change, list[Remedy]()
    if request.action in ("restart", "drain", "requeue"):
        needs.append("restart")
    if change.layers and change.layers != plan.layers:
        needs.append("repartition")
    if change.micro_batches and change.micro_batches != plan.micro_batches:
        needs.append("rebalance")
    if request.applied_to(plan).placement != plan.placement:
        needs.append("reassign")
    for remedy in needs:
        if remedy in trainer_info.refusals:
            raise Refusal(f"This job cannot take a {remedy}: {trainer_info.refusals[remedy]}")
    if change.layers:
        _check_counts(change.layers, plan.layers, "layers", "stage")
    if change.micro_batches or request.action == "rebalance":
        _check_counts(change.micro_batches, plan.micro_batches, "micro-batches", "replica")
    if change.placement and sorted(change.placement) != list(
        range(trainer_info.topology.world_size)
    ):
        raise Refusal("A placement must give each rank a slot of its own")
