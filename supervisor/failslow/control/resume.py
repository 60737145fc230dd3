"""Choose the state that a generation starts from."""

import contextlib
from collections.abc import Sequence

from failslow.config.job import Job
from failslow.control.journal import Journal
from failslow.protocol import NodeStatus, Resume
from failslow.storage.checkpoints import TRACKER, CheckpointStore


class NothingToResume(Exception):
    """The run had checkpoints, and none is usable."""


def discard(store: CheckpointStore, step: int, why: str, journal: Journal) -> None:
    aside = store.set_aside(step)
    message = f"The checkpoint of step {step} is damaged: {why}. It is now {aside}"
    journal.event("checkpoint_damaged", message, "warning", step=step, reason=why)


def choose(
    job: Job, wanted: Resume, nodes: Sequence[NodeStatus], store: CheckpointStore, journal: Journal
) -> Resume:
    if wanted.source == "memory" and all(node.handover == wanted.generation for node in nodes):
        return wanted
    if job.kind == "script":
        return Resume()
    had_checkpoints = bool(store.steps()) or (store.folder / TRACKER).exists()
    for step in store.steps():
        # Megatron's own checkpoints have no manifest, and its hooks judge those.
        if job.kind == "megatron" and store.manifest(step) is None:
            return Resume()
        if why := store.damage(step):
            discard(store, step, why, journal)
            continue
        with contextlib.suppress(OSError):
            store.track(step)
        return Resume(source="disk", step=step)
    if had_checkpoints:
        raise NothingToResume(
            f"No usable checkpoint is left in {store.folder}, and starting again from step 0 "
            "would overwrite the run. Restore one, or choose another --ckpt-dir"
        )
    return Resume()
