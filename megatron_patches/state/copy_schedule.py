"""Which snapshots go to the next node. A node's own snapshots never wait for that."""

from failslow.protocol.snapshots import SnapshotId
from failslow.storage.budget import NONE

# With one place there, no copy is whole while the next is under way. This many times as long
# is then left between two copies.
_REST = 4


class CopySchedule:
    """All ranks tell it the same, and so it says the same to all."""

    def __init__(self, copied: SnapshotId | None) -> None:
        self.allotment = NONE
        self.copied = copied
        """The newest that would outlive any one node."""
        self.sending: SnapshotId | None = None
        self._next_step = 0

    @property
    def protected(self) -> tuple[SnapshotId | None, ...]:
        """A copy is of use only beside the other nodes' own parts of that step."""
        return (self.sending, self.copied) if self.allotment.copies else ()

    def note(self, step: int, pending: bool, arrived: bool) -> None:
        """Some node is still copying, or all have finished. If neither, a part was overwritten."""
        if not self.sending or pending:
            return
        if arrived:
            self.copied = self.sending
            if self.allotment.copies == 1:
                self._next_step = step + _REST * (step - self.sending.step)
        self.sending = None

    def wants(self, snapshot: SnapshotId) -> bool:
        """Whether this one, which is about to be taken, is to be copied."""
        if self.sending or not self.allotment.copies or snapshot.step < self._next_step:
            return False
        self.sending = snapshot
        if self.allotment.copies == 1:
            self.copied = None
        return True
