"""Choose the state that a generation starts from."""

from collections.abc import Sequence
from pathlib import Path

from failslow.config.job import Job
from failslow.protocol.orders import Resume
from failslow.protocol.reports import NodeStatus
from failslow.runlog.event_log import EventLog
from failslow.storage.checkpoints import MANIFEST, TRACKER, CheckpointStore


class NothingToResume(Exception):
    """The run had checkpoints, and none is usable."""


def discard(store: CheckpointStore, step: int, why: str, event_log: EventLog) -> None:
    aside = store.set_aside(step)
    message = f"The checkpoint of step {step} is damaged: {why}. It is now {aside}"
    event_log.event("checkpoint_damaged", message, "warning", step=step, reason=why)


def _read_tracker(store: CheckpointStore) -> str | None:
    try:
        return (store.folder / TRACKER).read_text(errors="replace").strip()
    except FileNotFoundError:
        return None


def _looks_complete(folder: Path, vouched_for: bool) -> bool:
    """Megatron touches its tracker only after a save, so even a torn one vouches for that."""
    if any(folder.glob("mp_rank_*")):
        return vouched_for
    # PyTorch's distributed formats write their index last.
    return (folder / ".metadata").is_file() or (vouched_for and (folder / "metadata.json").exists())


def is_in_memory(wanted: Resume, nodes: Sequence[NodeStatus]) -> bool:
    return wanted.source == "memory" and all(node.handover == wanted.generation for node in nodes)


def choose(
    job: Job,
    wanted: Resume,
    nodes: Sequence[NodeStatus],
    store: CheckpointStore,
    event_log: EventLog,
) -> Resume:
    """Raises OSError where the folder cannot be read, which proves nothing about what it holds."""
    if is_in_memory(wanted, nodes):
        return wanted
    if job.kind == "script":
        return Resume()
    steps, tracker = store.steps(), _read_tracker(store)
    parts = CheckpointStore(store.folder / "parts").steps()
    advice = f"Copy every node's {store.folder}/parts/iter_* into one folder that all share"
    had_checkpoints = bool(steps) or tracker is not None
    if job.kind == "megatron" and tracker == "release":
        return Resume()
    if job.kind == "megatron" and tracker and tracker.isdecimal():
        # As for Megatron, what lies beyond its tracker is unfinished, or was rolled back.
        steps = [step for step in steps if step <= int(tracker)]
    for step in steps:
        if job.kind == "megatron" and not (store.path(step) / MANIFEST).exists():
            # Megatron wrote this one alone, so it is never moved.
            if not _looks_complete(store.path(step), vouched_for=tracker is not None):
                message = f"{store.path(step)} is incomplete, and was left as it is"
                event_log.event("checkpoint_skipped", message, "warning", step=step)
                continue
        elif why := store.damage(step):
            discard(store, step, why, event_log)
            continue
        if parts and parts[0] > step:
            message = f"Going on from step {step}, though step {parts[0]} is in parts. {advice}"
            event_log.event("checkpoint_skipped", message, "warning", step=parts[0])
        try:
            store.track(step)
        except OSError:
            # The bundled trainer is told its step, but Megatron would load another.
            if job.kind == "megatron" and tracker != str(step):
                raise
        return Resume(source="disk", step=step)
    if parts:
        raise NothingToResume(
            f"Step {parts[0]} was saved in parts, one on each node. {advice}, and give that as "
            "--ckpt-dir. To start over, delete the parts"
        )
    if had_checkpoints:
        flag = "--save" if job.kind == "megatron" else "--ckpt-dir"
        raise NothingToResume(
            f"No usable checkpoint is left in {store.folder}, and starting again from step 0 "
            f"would overwrite the run. Restore one, or choose another {flag}"
        )
    return Resume()
