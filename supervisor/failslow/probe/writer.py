"""Writing a ring file from Python, for Gloo. The caller serialises its threads."""

import mmap
import os
import struct
from pathlib import Path

from failslow.measure.step import Clock
from failslow.probe import format as ring
from failslow.probe.format import LANE, RECORD, LaneKind, Membership, Word

ISSUED, ENTERED, FINISHED = range(3)

# Both leave out the first word, which publishes the entry and so is stored last.
_LANE_FIELDS = struct.Struct("<QiiiiII")
_RECORD_FIELDS = struct.Struct("<QQQqqqiBBH")
_BLOCKING = int(Clock.BLOCKING)


def spare_counters() -> memoryview:
    """Counters like a lane's that nobody reads."""
    return memoryview(bytearray(24)).cast("Q")


class RingWriter:
    def __init__(self, directory: Path, rank: int, lanes: int = 4096, records: int = 16384) -> None:
        size = ring.file_bytes(lanes, records)
        path = directory / f"rank{rank}-{os.getpid()}-gloo{ring.SUFFIX}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # Reserved now, because a store to a page that /dev/shm cannot supply raises SIGBUS.
            os.posix_fallocate(descriptor, 0, size)
            self._memory = mmap.mmap(descriptor, size)
        except OSError:
            path.unlink()
            raise
        finally:
            os.close(descriptor)
        self._lane_capacity, self._capacity = lanes, records
        self._first_record = ring.file_bytes(lanes, 0)
        self._words = memoryview(self._memory).cast("Q")
        self._words[Word.VERSION] = ring.VERSION
        self._words[Word.RANK] = rank
        self._words[Word.LANE_CAPACITY] = lanes
        self._words[Word.RECORD_CAPACITY] = records
        self._words[Word.MAGIC] = ring.MAGIC

    def add_lane(self, member: Membership, kind: LaneKind, peer: int = -1) -> memoryview:
        """Returns the lane's counters, to be indexed by ISSUED, ENTERED and FINISHED."""
        used = self._words[Word.LANES_USED]
        if used >= self._lane_capacity:
            return spare_counters()
        offset = ring.HEADER_BYTES + used * LANE.itemsize
        fields = (member.communicator, member.rank, member.group_rank, member.size, peer, kind)
        _LANE_FIELDS.pack_into(self._memory, offset + 8, *fields, _BLOCKING)
        word = offset // 8
        self._words[word] = 1
        self._words[Word.LANES_USED] = used + 1
        return self._words[word + 5 : word + 8]

    def push(
        self,
        communicator: int,
        sequence: int,
        nbytes: int,
        start_ns: int,
        end_ns: int,
        duration_ns: int,
        peer: int,
        op: int,
    ) -> None:
        words = self._words
        head = words[Word.HEAD]
        if head - words[Word.TAIL] >= self._capacity:
            words[Word.DROPPED] += 1
            return
        words[Word.HEAD] = head + 1
        offset = self._first_record + head % self._capacity * RECORD.itemsize
        _RECORD_FIELDS.pack_into(
            self._memory, offset + 8, communicator, sequence, nbytes,
            start_ns, end_ns, duration_ns, peer, op, _BLOCKING, 0,
        )  # fmt: skip
        words[offset >> 3] = head + 1
