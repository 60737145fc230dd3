"""Take snapshots while the job trains. Every rank makes the same calls, and decides alike."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from failslow.protocol import events
from failslow.protocol.worker_messages import SnapshotTaken
from failslow.storage import budget
from megatron_patches.distributed.collectives import StepVote, gather_json, on_any_rank
from megatron_patches.runtime.session import Session
from megatron_patches.state.snapshot_budget import Needs, measure
from megatron_patches.state.snapshot_cost import MIN_INTERVAL, SnapshotCost
from megatron_patches.state.snapshots import Snapshots

Take = Callable[[], Future[None]]

# A rare step that a snapshot slows by more would look like a fault.
_NOTICEABLE_SHARE, _RARE_INTERVAL = 0.03, 4
# Time enough for a small job's memory to be made ready.
_MOMENT_SECONDS = 0.02
# Memory that was lacking may have come free.
_STEPS_TO_A_NEW_BUDGET = 500
_GIVEN_UP = {
    budget.ONE_COPY: (
        "Each node keeps one copy of its neighbour's snapshots and not two, so a node that is lost "
        "during a copy sends the job back to its last checkpoint"
    ),
    budget.LOCAL: (
        "Snapshots are not copied to other nodes, so a lost node sends the job back to its last "
        "checkpoint"
    ),
}


class SnapshotSchedule:
    def __init__(self, session: Session, snapshots: Snapshots) -> None:
        self._session, self._snapshots, job = session, snapshots, session.assignment.job
        self._interval = job.settings.snapshot_interval
        # With no supervisor, nobody would use them.
        self.on = self._wanted = self._interval != 0 and bool(session.assignment.socket)
        self.keeps_room = False
        """Each save goes through memory, so one place must stay even with no snapshots."""
        self._needs = Needs(0, 0, 0)
        self._lacked = self._awaits_save = False
        self._settled = False
        """Every place on every rank has the size that it needs."""
        self._cost = SnapshotCost()
        self._reserving: Future[None] | None = None
        self._copying: Future[None] | None = None
        self._problem = ""
        self._next_vote = self._taken_at = self._unbudgeted_steps = 0
        self._began = self._held_up = self._copy_seconds = 0.0

    def make_room(self, needs: Needs) -> None:
        """Call after a model's first step, when its optimizer's state is whole."""
        self._needs, self._snapshots.kept = needs, self._snapshots.latest
        if self._wanted:
            self._follow_budget()
        if not self.on:
            self.release()

    def release(self) -> None:
        """With snapshots off. The last one stays until a checkpoint has replaced it."""
        kept = self._snapshots.kept
        self._awaits_save &= bool(kept and kept.step > self._session.saved_step)
        if self._awaits_save:
            self._snapshots.free_all_but_kept()
        else:
            self._snapshots.free(self.keeps_room)

    def lacks_room(self, needs: Needs) -> str:
        """Why the state cannot go through memory once, beside a save."""
        snapshots = self._snapshots
        spare = snapshots.places.spare(snapshots.protected)
        if not on_any_rank(len(spare.content) < needs.part) or snapshots.copies.allotment.own:
            return ""
        nodes = measure(self._session.assignment, needs, snapshots.places.bytes_held())
        return budget.shortage(nodes, budget.ONE_MOVE)

    def keep_latest(self, step: int) -> None:
        """Call before a hand-over, which can then overwrite an older one."""
        snapshots = self._snapshots
        whole = not on_any_rank(bool(self._problem or self._copying))
        if whole and snapshots.latest and snapshots.latest.step < step:
            snapshots.kept = snapshots.latest

    def before_step(self, step: int, take: Take) -> None:
        """`take` begins a snapshot of the state after `step`."""
        self._began, self._held_up = time.monotonic(), 0
        kept = self._snapshots.kept
        if self._awaits_save and kept and kept.step <= self._session.saved_step:
            self.release()
        self._unbudgeted_steps += 1
        if self._lacked and self._unbudgeted_steps > _STEPS_TO_A_NEW_BUDGET:
            self.keep_latest(step + 1)
            self._follow_budget()
        if self.on and self._reserving and step >= self._next_vote and self._all_agree(step):
            began = time.monotonic()
            self.note_taken(step)
            try:
                self._copying = take()
                self._copying.add_done_callback(lambda _: self._note_copy(began))
            except Exception as error:  # Watching never harms the job.
                self._problem = repr(error)
            self._held_up = time.monotonic() - began

    def note_taken(self, step: int) -> None:
        self._taken_at, self._next_vote = step, step + (self._interval or MIN_INTERVAL)

    def before_update(self) -> None:
        if self._copying:
            began, (copying, self._copying) = time.monotonic(), (self._copying, None)
            if error := copying.exception():
                self._problem = repr(error)
            self._session.channel.send(SnapshotTaken())
            self._held_up += time.monotonic() - began

    def after_step(self, routine: bool) -> bool:
        """Returns whether the step is still like any other."""
        seconds = time.monotonic() - self._began
        if not self._held_up:
            if routine:
                self._cost.plain_step(seconds)
            return routine
        self._cost.snapshot_step(seconds, self._held_up, self._copy_seconds)
        rare = (self._interval or self._cost.interval()) >= _RARE_INTERVAL
        return routine and not (rare and (self._cost.share_of_a_step() or 0) > _NOTICEABLE_SHARE)

    def _note_copy(self, began: float) -> None:
        self._copy_seconds = time.monotonic() - began

    def _follow_budget(self) -> None:
        snapshots, self._unbudgeted_steps = self._snapshots, 0
        nodes = measure(self._session.assignment, self._needs, snapshots.places.bytes_held())
        allotment, shortage = budget.allot(nodes)
        if allotment == budget.NONE:
            return self._pause(shortage)
        if shortage and allotment != snapshots.copies.allotment:
            self._session.notice_once(
                events.SnapshotsReduced(f"{_GIVEN_UP[allotment]}: {shortage}")
            )
        snapshots.copies.allotment, self._lacked = allotment, bool(shortage)
        self.on, self._settled, self._awaits_save = True, False, False
        self._reserving = snapshots.arrange(self._needs.part)

    def _all_agree(self, step: int) -> bool:
        assert self._reserving
        snapshots, sending = self._snapshots, self._snapshots.copies.sending
        if self._reserving.done() and (error := self._reserving.exception()):
            self._problem = str(error)
        due = self._taken_at + (self._interval or self._cost.interval()) if self._taken_at else 0
        unsent = bool(sending) and self._session.channel.command().copied != sending
        pending = unsent and bool(snapshots.places.holder(sending))
        settled = self._settled or (
            self._reserving.done() and snapshots.places.all_fit(self._needs.part)
        )
        votes = [bool(self._problem), due, unsent, pending, not settled]
        failed, self._next_vote, unsent_on_any, pending_on_any, unsettled = StepVote(votes).read()
        if failed:
            self._pause(f"one could not be taken: {max(gather_json(self._problem))}")
            return False
        # Every rank has written its part of the latest by now.
        snapshots.kept, self._settled = snapshots.latest, not unsettled
        snapshots.copies.note(step, bool(pending_on_any), not unsent_on_any)
        return self._next_vote <= step and (self._settled or self._have_a_place())

    def _have_a_place(self) -> bool:
        """After a move, each place gets its new size once the snapshot in it is outdated."""
        assert self._reserving
        snapshots, size = self._snapshots, self._needs.part
        allotment = snapshots.copies.allotment
        if self._reserving.done() and not self._reserving.exception():
            if not snapshots.places.are_ready(size, allotment, snapshots.protected):
                self._reserving = snapshots.arrange(size)
        return not on_any_rank(not is_ready(self._reserving) or bool(self._reserving.exception()))

    def turn_off(self, why: str) -> None:
        """For good, and those taken so far are of no use either."""
        self._snapshots.kept = None
        self._pause(why)
        self._wanted = self._lacked = False

    def _pause(self, why: str) -> None:
        was_on, self.on, self._lacked, self._problem = self.on, False, True, ""
        self._awaits_save |= was_on
        self.release()
        if was_on and self._awaits_save:
            self._session.save_soon()
        if was_on:
            message = f"No snapshots are taken, so a crash goes back to the last checkpoint: {why}"
            self._session.notice_once(events.SnapshotsOff(message))


def is_ready(work: Future[None]) -> bool:
    return work.done() or bool(wait([work], _MOMENT_SECONDS).done)
