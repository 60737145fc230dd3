"""The agent's care of this node's snapshots. Its own thread never waits for any of it."""

import functools
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from failslow.config.cluster import is_loopback
from failslow.config.job import Job
from failslow.node import snapshot_copies
from failslow.protocol import events
from failslow.protocol.orders import Order
from failslow.protocol.reports import Notice
from failslow.protocol.snapshots import Holding, Part, SnapshotId
from failslow.storage import snapshots
from failslow.system.background import Background

# The next node may not have heard the key yet, or may just have died, which is told anyway.
_FAILURES_BEFORE_A_WARNING = 2


class SnapshotKeeper:
    def __init__(
        self,
        job: Job,
        memory_folder: Path,
        wake: Callable[[], None],
        send: Callable[[Notice], None],
    ) -> None:
        self._job, self._folder = job, snapshots.in_memory(memory_folder)
        self._wake, self._send = wake, send
        self._thread = Background("snapshots")
        self._receiver = None
        if job.nnodes > 1 and job.settings.snapshot_interval != 0:
            loopback = is_loopback(job.master_addr) and ":" not in job.master_addr
            self._receiver = snapshot_copies.Receiver(self._folder, loopback, self._received)
        self._copying: tuple[SnapshotId, Future[None]] | None = None
        self._failures, self._warned = 0, False
        self._stored = self._find_stored()
        self.parts: dict[Path, Part] = {}
        """In memory, as of the last `look`."""
        self.copied: SnapshotId | None = None
        self.changed = False

    @property
    def port(self) -> int:
        return self._receiver.port if self._receiver else 0

    def holdings(self) -> tuple[Holding, ...]:
        return snapshots.holdings([*self._stored, *self.parts.values()])

    def reusable_bytes(self) -> int:
        return snapshots.reusable_bytes(self._folder)

    def look(self, order: Order, node: int | None) -> None:
        """Read the folder again, and begin to copy what is new in it."""
        self.changed = False
        self.parts = snapshots.read_parts(self._folder)
        if self._copying and self._copying[1].done():
            (self.copied, copy), self._copying = self._copying, None
            self._note(copy.exception(), node)
        if not self._receiver or node is None:
            return
        self._receiver.key = order.snapshot_key
        if self._copying or not (order.launch and order.launch.peers and order.intent == "run"):
            return
        wanted = self._newest_to_copy(order.launch.generation)
        if wanted and (snapshot := wanted[0][1].snapshot) != self.copied:
            peer = order.launch.peers[(node + 1) % self._job.nnodes]
            rate = self._job.settings.snapshot_rate * 1e6
            work = functools.partial(snapshot_copies.send, wanted, peer, order.snapshot_key, rate)
            self._copying = (snapshot, self._thread.submit(work))
            self._copying[1].add_done_callback(lambda _: self._received())

    def _find_stored(self) -> list[Part]:
        job = self._job
        if job.node_rank is None:
            return []
        folders = (
            snapshots.stored_on(job.ckpt_dir, step, job.node_rank)
            for step in snapshots.stored_steps(job.ckpt_dir)
        )
        return [part for folder in folders for part in snapshots.read_parts(folder).values()]

    def _newest_to_copy(self, generation: int) -> dict[int, tuple[Path, Part]]:
        """By local rank. Empty until every rank has written its part."""
        newest = {}
        for local_rank in range(self._job.nproc_per_node):
            places = (p for p in snapshots.places(self._folder, local_rank) if p in self.parts)
            if not (path := max(places, key=lambda p: self.parts[p].snapshot, default=None)):
                return {}
            newest[local_rank] = (path, self.parts[path])
        first = newest[0][1]
        same = all(part.snapshot == first.snapshot for _, part in newest.values())
        return newest if same and first.unique_bytes and first.snapshot[0] == generation else {}

    def _received(self) -> None:
        self.changed = True
        self._wake()

    def _note(self, error: BaseException | None, node: int | None) -> None:
        self._failures = self._failures + 1 if error else 0
        if self._failures >= _FAILURES_BEFORE_A_WARNING and not self._warned:
            self._warned = True
            message = (
                f"Node {node} cannot copy its snapshots to the next node: {error}. Until it can, "
                "losing that node sends the job back to its last checkpoint"
            )
            self._send(Notice.of(events.SnapshotNotCopied(message)))
