"""Choose the state that a generation starts from."""

from collections.abc import Collection

from failslow.protocol import events
from failslow.protocol.capabilities import Capabilities
from failslow.protocol.orders import Resume
from failslow.runlog.event_log import EventLog
from failslow.storage.checkpoints import CheckpointStore
from failslow.storage.snapshots import stored


class NothingToResume(Exception):
    """The run had checkpoints, and none is usable."""


def discard(store: CheckpointStore, step: int, why: str, event_log: EventLog) -> None:
    aside = store.set_aside(step)
    message = f"The checkpoint of step {step} is damaged: {why}. It is now {aside}"
    event_log.write(events.CheckpointDamaged(message, step=step, reason=why))


def choose(
    capabilities: Capabilities, store: CheckpointStore, event_log: EventLog, last: int | None = None
) -> Resume:
    """From the disk. Raises OSError where that cannot be read, which proves nothing.

    No checkpoint after `last` is taken, if there is one up to it.
    """
    if not capabilities.uses_folder:
        return Resume()
    steps, tracker = store.steps(), store.tracker()
    parts, is_megatron = store.steps_in_parts(), capabilities.checkpoints == "megatron"
    advice = f"Copy every node's {store.folder}/parts/iter_* into one folder that all share"
    had_checkpoints = bool(steps) or tracker is not None
    if is_megatron and tracker == "release":
        return Resume()
    if (tracked := store.tracked_step()) is not None:
        # As for Megatron, what lies beyond its tracker is unfinished, or was rolled back.
        steps = [step for step in steps if step <= tracked]
    steps = [step for step in steps if last is None or step <= last] or steps
    for step in steps:
        if is_megatron and not store.has_manifest(step):
            # Megatron wrote this one alone, so it is never moved.
            if not store.looks_complete(step, vouched_for=tracker is not None):
                message = f"{store.path(step)} is incomplete, and was left as it is"
                event_log.write(events.CheckpointSkipped(message, step=step))
                continue
        elif why := store.damage(step):
            discard(store, step, why, event_log)
            continue
        if parts and parts[0] > step:
            message = f"Going on from step {step}, though step {parts[0]} is in parts. {advice}"
            event_log.write(events.CheckpointSkipped(message, step=parts[0]))
        try:
            store.track(step)
        except OSError:
            # The bundled trainer is told its step, but Megatron would load another.
            agree = tracker == str(step) and store.step_of_state_tracker() in (None, step)
            if is_megatron and not agree:
                raise
        return Resume(source="disk", step=step)
    if parts:
        raise NothingToResume(
            f"Step {parts[0]} was saved in parts, one on each node. {advice}, and give that as "
            "--ckpt-dir. To start over, delete the parts"
        )
    if had_checkpoints:
        flag = "--save" if is_megatron else "--ckpt-dir"
        raise NothingToResume(
            f"No usable checkpoint is left in {store.folder}, and starting again from step 0 "
            f"would overwrite the run. Restore one, or choose another {flag}"
        )
    return Resume()


def loaded_step(store: CheckpointStore, step: int, asked: int | None) -> int:
    """What workers load when they are given `step`: --ckpt-step holds until they save under it."""
    if asked is None or asked >= step:
        return step
    manifest = store.manifest(step)
    return step if manifest and manifest.model.get("ckpt_step") == asked else asked


def refuse_to_start_over(store: CheckpointStore, passed_over: Collection[int]) -> None:
    """Call when there is no checkpoint, and no snapshot is usable."""
    for step in store.snapshot_steps():
        # Without node 0's share it is what the others could save of a job that lost node 0 early.
        if step not in passed_over and store.has_first_share(step):
            raise NothingToResume(
                f"The snapshot in {stored(store.folder, step)} is incomplete, damaged or makes no "
                "step, and there is no checkpoint. It is kept. Move it away to start from step 0"
            )
