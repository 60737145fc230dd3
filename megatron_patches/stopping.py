"""Put a Megatron job's state where the agreed stop wants it, or in the other place."""

from collections.abc import Callable
from typing import Any

from failslow.protocol import Stop, Stopped
from megatron_patches.handover import hand_over
from megatron_patches.session import Session
from megatron_patches.training_state import TrainingState


def secure_state(
    session: Session,
    state: TrainingState | None,
    progress: dict[str, Any],
    save: Callable[[], str | None],
    step: int,
    finished: bool,
) -> Stopped | None:
    """`save` writes a durable checkpoint and returns why it could not, the same on all ranks.

    `state` is None where it cannot be handed over in memory. If it could be put nowhere, the
    result is None and training must go on, as the ranks hold the only copy.
    """
    assignment = session.assignment
    folder = assignment.handover_folder(assignment.launch.generation)

    def in_memory() -> bool:
        with session.phase("handover"):
            return state is not None and hand_over(folder, state, progress)

    if session.stop == Stop.HAND_OVER and not finished and in_memory():
        return Stopped(step=step, state="memory")
    problem = save()
    if problem is None:
        if not assignment.launch.shared_checkpoints and not finished:
            # If the job is to go on after all, parts on separate disks are of no use to it.
            in_memory()
        return Stopped(step=step, state="disk", finished=finished)
    kept = in_memory()
    if not kept and not finished:
        session.decline_stop(problem, step)
        return None
    return Stopped(
        step=step, state="memory" if kept else "nothing", finished=finished, problem=problem
    )
