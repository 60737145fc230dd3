"""Reading one ring file while its process writes to it."""

import mmap
import os
from pathlib import Path

import numpy as np

from failslow.probe import format as ring
from failslow.probe.format import LANE, RECORD, Word

NO_RECORDS = np.zeros(0, RECORD)
# numpy copies opaque rows many times faster than rows with fields.
_OPAQUE = np.dtype((np.void, RECORD.itemsize))


def join(parts: list[np.ndarray]) -> np.ndarray:
    """A new array of the records in `parts`."""
    return np.concatenate([part.view(_OPAQUE) for part in parts]).view(RECORD)


def select(records: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return records if wanted.all() else records.compress(wanted)


class RingReader:
    """A ring's only reader. A damaged ring reads as empty."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._header = memoryview(memory)[: ring.HEADER_BYTES].cast("Q")
        self.rank = self._header[Word.RANK]
        lanes, self.capacity = self._header[Word.LANE_CAPACITY], self._header[Word.RECORD_CAPACITY]
        self._lanes = np.frombuffer(memory, LANE, lanes, ring.HEADER_BYTES)
        self._records = np.frombuffer(memory, RECORD, self.capacity, ring.file_bytes(lanes, 0))
        self._tail = self._header[Word.TAIL]

    @classmethod
    def open(cls, path: Path) -> "RingReader | None":
        """None if the file is not, or not yet, a ring of this version."""
        try:
            with open(path, "r+b", buffering=0, opener=_open_without_waiting) as file:
                memory = mmap.mmap(file.fileno(), 0)
        except (OSError, ValueError):
            return None
        if len(memory) >= ring.HEADER_BYTES:
            magic, version, rank, lanes, records = np.frombuffer(memory[:40], "<u8").tolist()
            known = (magic, version) == (ring.MAGIC, ring.VERSION) and rank < 2**31
            if known and records and ring.file_bytes(lanes, records) == len(memory):
                return cls(memory)
        memory.close()
        return None

    def _intact(self) -> bool:
        # Touching the mapping beyond the end of a truncated file would raise SIGBUS.
        return self._memory.size() >= len(self._memory) and self._header[Word.MAGIC] == ring.MAGIC

    def counts(self) -> tuple[int, int, int]:
        """Records written, records dropped, and records not read yet."""
        if not self._intact():
            return self._tail, 0, 0
        head = self._header[Word.HEAD]
        if not 0 <= head - self._tail <= self.capacity:
            return self._tail, 0, 0
        return head, self._header[Word.DROPPED], head - self._tail

    def drain(self) -> np.ndarray:
        """Copy out the finished records and give their room back to the writers."""
        count = self.counts()[2]
        parts = []
        while count:
            first = self._tail % self.capacity
            part = self._records[first : first + count]
            numbers = np.arange(1, len(part) + 1, dtype=np.uint64) + np.uint64(self._tail)
            unfinished = (part["commit"] != numbers).nonzero()[0]
            if len(unfinished):
                part = part[: unfinished[0]]
            parts.append(part)
            self._tail += len(part)
            count = 0 if len(unfinished) else count - len(part)
        if not parts:
            return NO_RECORDS
        records = join(parts)
        self._header[Word.TAIL] = self._tail
        return records

    def lanes(self, first: int = 0) -> np.ndarray:
        """A view of the lanes from number `first`. Only those marked ready are filled in."""
        used = self._header[Word.LANES_USED] if self._intact() else 0
        return self._lanes[first : min(used, len(self._lanes))]

    def set_device_timing(self, on: bool) -> None:
        if self._intact():
            self._header[Word.DEVICE_TIMING] = int(on)


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)
