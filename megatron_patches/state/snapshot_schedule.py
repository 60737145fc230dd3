"""Take snapshots while the job trains. Every rank makes the same calls, and decides alike."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from failslow.protocol import events
from failslow.protocol.worker_messages import SnapshotTaken
from failslow.system import host
from megatron_patches.distributed.collectives import StepVote, gather_json
from megatron_patches.runtime.session import Session
from megatron_patches.state.snapshot_cost import MIN_INTERVAL, SnapshotCost
from megatron_patches.state.snapshots import Snapshots

Take = Callable[[], Future[None]]

# A rare step that a snapshot slows by more would look like a fault.
_NOTICEABLE_SHARE, _RARE_INTERVAL = 0.03, 4
# Time enough for a small job's memory to be made ready.
_MOMENT_SECONDS = 0.02


class SnapshotSchedule:
    def __init__(self, session: Session, snapshots: Snapshots) -> None:
        self._session, self._snapshots, job = session, snapshots, session.assignment.job
        self._interval = job.settings.snapshot_interval
        # With no supervisor, nobody would use them.
        self.on = self._interval != 0 and bool(session.assignment.socket)
        self._has_peer = job.nnodes > 1
        self._cost = SnapshotCost()
        self._reserving: Future[None] | None = None
        self._copying: Future[None] | None = None
        self._problem = ""
        self._next_vote = self._taken_at = 0
        self._began = self._held_up = self._copy_seconds = 0.0

    def make_room(self, size: int) -> None:
        """Call after a model's first step, when its optimizer's state is whole."""
        if not self.on:
            return
        assignment = self._session.assignment
        room = host.clearly_free(shutil.disk_usage(assignment.memory_folder).free)
        own = (max(0, 2 * size - self._snapshots.bytes_held()), room)
        nodes: dict[int, tuple[int, int]] = {}
        for rank, (needed, room) in enumerate(gather_json(own)):
            earlier, least = nodes.get(node := assignment.node_of(rank), (0, room))
            nodes[node] = (earlier + needed, min(least, room))
        for node, (needed, room) in nodes.items():
            if needed > room:
                return self.turn_off(
                    f"node {node} needs {needed >> 20:,} MiB more memory for two of them, and "
                    f"{room >> 20:,} MiB are clearly free. Raise its limit, or enlarge --shm-dir"
                )
        self._snapshots.to_copy = self._has_peer
        self._reserving = self._snapshots.reserve(size, both=True)

    def before_step(self, step: int, take: Take) -> None:
        """`take` begins a snapshot of the state after `step`."""
        self._began, self._held_up = time.monotonic(), 0
        if self.on and self._reserving and step >= self._next_vote and self._all_agree(step):
            began = time.monotonic()
            self._snapshots.kept = self._snapshots.latest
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

    def _all_agree(self, step: int) -> bool:
        assert self._reserving
        if is_ready(self._reserving) and (error := self._reserving.exception()):
            self._problem = str(error)
        due = self._taken_at + (self._interval or self._cost.interval()) if self._taken_at else 0
        if not self._reserving.done() or self._awaits_copy():
            due = max(due, step + 1)
        failed, due = StepVote([bool(self._problem), due]).read()
        if failed:
            self.turn_off(f"one could not be taken: {max(gather_json(self._problem))}")
        self._next_vote = due
        return not failed and due <= step

    def _awaits_copy(self) -> bool:
        """The older snapshot must stay until the newer could outlive any one node."""
        snapshots = self._snapshots
        if not snapshots.to_copy or snapshots.latest == snapshots.kept:
            return False
        return self._session.channel.command().copied != snapshots.latest

    def turn_off(self, why: str) -> None:
        self.on = self._snapshots.to_copy = False
        self._snapshots.free()
        if self._session.channel.rank == 0:
            message = f"No snapshots are taken, so a crash goes back to the last checkpoint: {why}"
            self._session.notice(events.SnapshotsOff(message))


def is_ready(work: Future[None]) -> bool:
    return work.done() or bool(wait([work], _MOMENT_SECONDS).done)
