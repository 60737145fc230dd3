"""The controller's work in the checkpoint folder, which may be slow, read-only or gone."""

import contextlib
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

from failslow.control.context import Context
from failslow.control.recovery.good_state import GoodStateTracker
from failslow.control.recovery.resume import StartingPoint, choose_state
from failslow.control.run_state import RunState
from failslow.control.state import ControllerState
from failslow.protocol import events
from failslow.protocol.orders import Resume
from failslow.protocol.snapshots import SnapshotId
from failslow.storage.checkpoints import CheckpointStore
from failslow.system.background import Background

_CHECK_SECONDS = 2
_QUICK_ANSWER_SECONDS = 0.2
_BLOCKED_SECONDS = 10
_CLOSE_SECONDS = 5
_REMEMBERED_CHECKPOINTS = 16


@dataclass(frozen=True)
class _Wishes:
    """What the folder is to hold."""

    generation: int
    run_state: RunState
    run: str
    token: str
    saved_step: int
    started_after: int | None
    """None until the workers have made a step."""
    inherited: frozenset[int]
    """The steps of the snapshots that an earlier start has stored."""
    passed_over: frozenset[SnapshotId]


class CheckpointFolder:
    """Nothing here waits for the disk, and no trouble with it is warned of twice."""

    def __init__(
        self, context: Context, good: GoodStateTracker, store: CheckpointStore, thread: Background
    ) -> None:
        self._state, self._event_log = context.state, context.event_log
        self._storage, self._good = context.state.storage, good
        self._store, self._thread = store, thread
        self._search: Future[StartingPoint] | None = None
        self._check: Future[list[int] | None] | None = None
        self._checked: _Wishes | None = None
        self._checked_at = self._searched_at = 0.0
        # Only the background thread uses these.
        self._claimed = 0
        self._tidied: tuple[int, ...] = ()
        self._written: RunState | None = None

    def starting_point(
        self, least_generation: int, snapshot: Resume | None, now: float
    ) -> StartingPoint | None:
        """None until the disk has answered well. Raises NothingToResume."""
        if not self._search:
            self._searched_at, state = now, self._state.model_copy(deep=True)
            find = partial(self._find, least_generation, snapshot, state)
            self._search = self._thread.submit(find, _QUICK_ANSWER_SECONDS)
        if not self._search.done():
            if now - self._searched_at > _BLOCKED_SECONDS:
                self.cannot_read(f"{self._store.folder} does not answer", now)
            return None
        search, self._search = self._search, None
        try:
            point = search.result()
        except OSError as error:
            self.cannot_read(str(error), now)
            return None
        self._storage.damaged = None
        # The nodes may have changed since the search began.
        same_choice = point.resume == snapshot or (
            not point.resume.snapshot and point.saved_step >= (snapshot.step if snapshot else 0)
        )
        return point if same_choice and point.generation >= least_generation else None

    def cannot_read(self, problem: str, now: float) -> None:
        storage = self._storage
        storage.unreadable_since, storage.retry_at = storage.unreadable_since or now, now + 1
        self.warn(events.StorageFailed(f"Waiting for the checkpoint folder: {problem}"))
        storage.problem = problem

    def found_damaged(self, step: int, how: str) -> None:
        self._storage.damaged = (step, how)

    def first_step_made(self) -> None:
        self._storage.unreadable_since = None

    def saved(self, event: events.CheckpointSaved, now: float) -> None:
        storage, launch = self._storage, self._state.order.launch
        self._event_log.write(event)
        self._check = None  # It may have looked before this save.
        if launch and launch.shared_checkpoints and isinstance(event.step, int):
            self._good.saved(event.step, now)
            storage.checkpoints_gone = False
            storage.checkpoints = (event.step, *storage.checkpoints[:_REMEMBERED_CHECKPOINTS])
        if storage.problem:
            storage.problem = ""
            message = "Checkpoints are being saved again"
            self._event_log.write(events.StorageRestored(message, step=event.step))

    def warn(self, event: events.CheckpointFailed | events.StorageFailed) -> None:
        """Every failed save is logged, but only the first trouble is shown."""
        if not self._storage.problem:
            self._event_log.write(event)
        elif isinstance(event, events.CheckpointFailed):
            self._event_log.write(event, "quiet")
        self._storage.problem = event.message

    def tend(self, now: float) -> None:
        """Keep the run's own files in the folder, and have a deleted checkpoint saved again."""
        if self._check and not self._check.done():
            return
        if self._check and not self._check.exception():
            if (steps := self._check.result()) is not None:
                self._note_checkpoints(steps)
        self._check, wishes = None, self._wishes()
        if wishes != self._checked or now - self._checked_at > _CHECK_SECONDS:
            self._checked, self._checked_at = wishes, now
            self._check = self._thread.submit(partial(self._restore, wishes))

    def close(self) -> None:
        wishes = self._wishes()
        self._thread.submit(partial(wishes.run_state.save, self._store))
        if self._state.order.exit_code == 0:
            saved_step = max(wishes.saved_step, self._state.good.saved_in_parts)
            wishes = replace(wishes, saved_step=saved_step)
        self._thread.submit(partial(self._tidy_snapshots, wishes))
        self._thread.flush(_CLOSE_SECONDS)

    def _wishes(self) -> _Wishes:
        state, order = self._state, self._state.order
        storing = {order.store.snapshot.step} if order.store else set()
        return _Wishes(
            state.generation,
            RunState.of(state),
            order.run.id,
            order.folder_token,
            state.good.saved_step if state.generation else 0,
            state.progress.started_after if state.progress.stepped else None,
            frozenset(state.good.inheritance.stored_steps) - storing,
            state.good.passed_over,
        )

    def _note_checkpoints(self, steps: list[int]) -> None:
        state = self._state
        known = tuple(step for step in steps if step <= state.good.saved_step)
        self._storage.checkpoints = known[:_REMEMBERED_CHECKPOINTS]
        if steps or not (self._checked and self._checked.saved_step):
            return
        self._storage.checkpoints_gone = True
        if state.good.saved_step and state.progress.stepped and not state.storage.problem:
            state.direct(save_id=state.order.directives.save_id + 1)
            self._good.checkpoints_lost()
            problem = f"The checkpoints in {self._store.folder} have gone"
            self.warn(events.StorageFailed(f"{problem}. Training goes on, and is saved again"))

    def _find(self, least: int, snapshot: Resume | None, state: ControllerState) -> StartingPoint:
        store, fenced = self._store, self._store.fenced_generation()
        generation = max(least, fenced + (fenced != self._claimed))
        # Only once the fence has moved is it certain which checkpoint is the newest. Where it
        # cannot be moved, nothing can be published either.
        with contextlib.suppress(OSError):
            store.hand_fence_to(generation)
            self._claimed = generation
            self._name_run(state.order.run.id)
        return choose_state(state, snapshot, generation, store, self._event_log)

    def _name_run(self, run: str) -> None:
        if self._store.run_id() != run:
            self._store.write_run_id(run)

    def _restore(self, wishes: _Wishes) -> list[int] | None:
        """Returns the steps of the checkpoints, unless the folder is another job's."""
        store, names = self._store, self._store.private_names()
        if f"token-{wishes.token}" not in names:
            if any(name.startswith("token-") for name in names):
                return None  # The lease will show that too.
            store.write_token(wishes.token)
        if store.fenced_generation() < wishes.generation:
            store.hand_fence_to(wishes.generation)
            self._claimed = wishes.generation
        run_state = wishes.run_state
        if (run_state != self._written or "state.json" not in names) and run_state.save(store):
            self._written = run_state
        with contextlib.suppress(OSError):
            if wishes.generation:
                self._name_run(wishes.run)
            self._tidy_snapshots(wishes)
        return store.steps()

    def _tidy_snapshots(self, wishes: _Wishes) -> None:
        """Stored ones stay as they are until the job has shown that it can go on."""
        store, after = self._store, wishes.started_after
        if after is None or (wishes.generation, wishes.saved_step) == self._tidied:
            return
        # A node of the earlier start may have stored one since this start began.
        stored = {each.snapshot for each in store.stored_snapshots()}
        passed_over = {each.step for each in stored & wishes.passed_over}
        for step in store.snapshot_steps():
            if step in passed_over or (step in wishes.inherited and step > after):
                reason, aside = f"the job went on from step {after}", store.set_snapshot_aside(step)
                message = f"The stored snapshot of step {step} is now {aside}, as {reason}"
                self._event_log.write(events.SnapshotSetAside(message, step=step, reason=reason))
        if wishes.saved_step in (*store.steps(), *store.steps_in_parts()):
            store.remove_snapshots(wishes.saved_step)
        self._tidied = (wishes.generation, wishes.saved_step)
