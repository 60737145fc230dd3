"""Judge the snapshots and the nodes that an earlier start has left. Nothing here changes anything.

A snapshot is only a faster way to the state that the command would reach from its checkpoints.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from failslow.config.job import Job
from failslow.config.script import argument
from failslow.protocol.orders import RunIdentity
from failslow.protocol.reports import NodeStatus
from failslow.protocol.snapshots import Holding, SnapshotId
from failslow.storage.checkpoints import RUN_ID, TRACKER
from failslow.storage.snapshots import unfit


class Inheritance(BaseModel):
    """What the checkpoint folder held when node 0's supervisor began."""

    new_run: bool = False
    """It named no run, and no node has since."""
    stored: tuple[Holding, ...] = ()
    stored_steps: tuple[int, ...] = ()
    """Also of the snapshots that cannot be read."""
    saved_step: int = 0
    """That of the run's newest checkpoint, as an earlier start last knew it."""
    tracked_step: int | None = None
    tracked_is_ours: bool = True
    damaged: tuple[int, ...] = ()
    """The tracker was lowered past these checkpoints by failslow, and not by the operator."""


@dataclass(frozen=True)
class Verdict:
    passed_over: tuple[SnapshotId, ...] = ()
    reason: str = ""
    """The operator's choice that outranks them, if it is one."""
    refusal: str = ""


def judge(
    job: Job, run: str, found: Inheritance, held: Sequence[Holding], saved_step: int
) -> Verdict:
    """`held` is what the nodes report. `saved_step` is that of the checkpoint to start from."""
    held = [*found.stored, *held]
    if why := _operators_choice(job, found, [each for each in held if _is_of(run, each)]):
        return Verdict(tuple({each.snapshot for each in held}), why)
    unusable = set()
    for each in sorted(held, key=lambda each: each.snapshot, reverse=True):
        if different := _differences(job, run, each):
            if each.snapshot.step > saved_step:
                why = "; ".join(different)
                return Verdict(refusal=unfit(job.ckpt_dir, each.snapshot.step, why))
            unusable.add(each.snapshot)
    return Verdict(tuple(unusable))


def continues(job: Job, run: RunIdentity, found: Inheritance, node: NodeStatus) -> bool:
    """Whether this start takes over the run of a waiting node, which its folder cannot name."""
    knew_folder = job.saves_in_folder and node.shares_checkpoints
    return found.new_run and not knew_folder and bool(node.run and node.run.command == run.command)


def _is_of(run: str, held: Holding) -> bool:
    return held.origin.run in ("", run)


def _operators_choice(job: Job, found: Inheritance, held: Sequence[Holding]) -> str:
    asked = argument(job.script, "--ckpt-step") or ""
    obeyed = {each.origin.ckpt_step for each in held if each.origin.run}
    if asked.isdecimal() and obeyed and int(asked) not in obeyed:
        return f"--ckpt-step asks for step {int(asked)}"
    if found.tracked_step is None:
        return ""
    known = {found.saved_step, *(each.origin.checkpoint for each in held)}
    newest = max(known.difference(found.damaged), default=0)
    if found.tracked_step < newest:
        return f"{TRACKER} was lowered from {newest} to {found.tracked_step}"
    if found.tracked_step > max(known) and not found.tracked_is_ours:
        return f"step {found.tracked_step} was saved since, without failslow"
    return ""


def _differences(job: Job, run: str, held: Holding) -> list[str]:
    """The workers compare the model, which only they know."""
    if not _is_of(run, held):
        return [f"it is of run {held.origin.run}, which {RUN_ID} on node 0 does not name"]
    theirs, ours = held.origin.topology or job.topology, job.topology
    sizes = (
        ("the number of nodes", held.origin.nnodes or job.nnodes, job.nnodes),
        ("the number of ranks", held.world_size, ours.world_size),
        ("--tp", theirs.tp, ours.tp),
        ("--pp", theirs.pp, ours.pp),
    )
    return [f"{name} is {a} there and {b} here" for name, a, b in sizes if a != b]
