"""Choose the state to resume from: a snapshot, a checkpoint or nothing."""

from collections.abc import Collection
from dataclasses import dataclass

from failslow.control.state import ControllerState
from failslow.protocol import events
from failslow.protocol.capabilities import Capabilities
from failslow.protocol.orders import Resume, Stop
from failslow.runlog.event_log import EventLog
from failslow.storage.checkpoints import CheckpointStore
from failslow.storage.snapshots import stored


class NothingToResume(Exception):
    """The run had checkpoints, and none is usable."""


@dataclass(frozen=True)
class StartingPoint:
    generation: int
    resume: Resume
    own_split: bool = False
    """Only the script's own split can start from it."""
    saved_step: int = 0
    """That of the checkpoint which is loaded, or which a snapshot has been preferred to."""


def usable_snapshot(state: ControllerState) -> Resume | None:
    if not (held := state.good.snapshot):
        return None
    if held.snapshot == state.good.resume.snapshot:
        return state.good.resume
    return Resume(source="snapshot", step=held.snapshot.step, generation=held.snapshot.generation)


def needs_no_folder(state: ControllerState, snapshot: Resume) -> bool:
    # Workers that were cut off may have saved a step that the controller never heard of.
    # A snapshot does not wait for a folder that is in trouble, though.
    outdated = _outdates(state, state.good.saved_step, snapshot.step) and not state.storage.problem
    # A supervisor's first generation has to learn from the folder which numbers are free.
    return bool(state.generation) and not outdated


def choose_state(
    state: ControllerState,
    snapshot: Resume | None,
    generation: int,
    store: CheckpointStore,
    event_log: EventLog,
) -> StartingPoint:
    """`snapshot`, unless a checkpoint is newer. It reads the disk, and may raise OSError."""
    capabilities, found = state.expected.capabilities, state.good.inheritance
    known = state.good.saved_step
    if known and not (snapshot or store.steps() or store.has_set_aside()):
        raise OSError(f"the checkpoint of step {known} has gone from {store.folder}")
    if state.storage.damaged and state.storage.damaged[0] in store.steps():
        _discard(store, *state.storage.damaged, event_log)
    try:
        resume = choose_checkpoint(capabilities, store, event_log, state.good.replay_from)
    except NothingToResume:
        if not snapshot or snapshot.step < max(store.steps_in_parts(), default=0):
            raise
        resume = Resume()
    saved = loaded_step(store, resume.step, found.asked_step)
    if snapshot and not _outdates(state, saved, snapshot.step):
        return StartingPoint(generation, snapshot, saved_step=saved)
    if resume.source == "nothing" and found.stored_steps and not state.progress.furthest_step:
        _refuse_to_start_over(store, [each.step for each in state.good.passed_over])
    # Fresh weights depend on the split, and so may what Megatron has saved alone.
    ours = resume.source == "disk" and store.read_manifest(resume.step)
    return StartingPoint(generation, resume, own_split=not ours, saved_step=saved)


def _outdates(state: ControllerState, saved_step: int, snapshot_step: int) -> bool:
    # Of one step, the checkpoint can take more of a changed command, or was asked for.
    wins_ties = not state.generation or state.order.stop == Stop.SAVE
    return saved_step > snapshot_step or (wins_ties and 0 < saved_step == snapshot_step)


def _discard(store: CheckpointStore, step: int, why: str, event_log: EventLog) -> None:
    aside = store.set_aside(step)
    message = f"The checkpoint of step {step} is damaged: {why}. It is now {aside}"
    event_log.write(events.CheckpointDamaged(message, step=step, reason=why))


def choose_checkpoint(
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
            _discard(store, step, why, event_log)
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


def _refuse_to_start_over(store: CheckpointStore, passed_over: Collection[int]) -> None:
    """Call when there is no checkpoint, and no snapshot is usable."""
    for step in store.snapshot_steps():
        # Without node 0's share it is what the others could save of a job that lost node 0 early.
        if step not in passed_over and store.has_first_share(step):
            raise NothingToResume(
                f"The snapshot in {stored(store.folder, step)} is incomplete, damaged or makes no "
                "step, and there is no checkpoint. It is kept. Move it away to start from step 0"
            )
