"""The node agent's view of the calls that its workers make."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from failslow.measure.step import Clock
from failslow.probe.format import SUFFIX, LaneKind, Membership, Op, Position
from failslow.probe.reader import NO_RECORDS, RingReader, join, select
from failslow.probe.steps import MAX_HISTORY, InferredStep, StepFinder
from failslow.probe.traffic import summarise

_FIRST_IDLE_OP = int(Op.GROUP)


class CallMonitor:
    """Reads the rings in one generation's directory, only when asked and from one thread.

    Rings may appear at any time. A missing directory or a damaged file reads as no calls.
    """

    def __init__(self, ring_dir: Path) -> None:
        self._directory: Path | None = ring_dir
        self._rings: dict[str, RingReader] = {}
        self._lanes_read: dict[str, int] = defaultdict(int)
        self._held: dict[int, np.ndarray] = {}
        self._discarded = 0
        self._device_timing = False
        self._members: set[Membership] = set()
        self._new_members: list[Membership] = []
        self._sizes: dict[int, int] = {}
        self._finders: dict[int, StepFinder] = {}

    def take(self, rank: int, until_ns: int) -> np.ndarray:
        """TRAFFIC_ROW rows of the calls that ended since the last take, up to `until_ns`."""
        self._discover()
        records = self._collect(rank)
        due = records["end_ns"] <= until_ns
        if not due.all():
            self._held[rank] = records.compress(~due)
            records = records.compress(due)
        return summarise(rank, records)

    def inferred_steps(self) -> list[InferredStep]:
        """The steps that ended since the last call. Use this or `take`, not both."""
        self._discover()
        self._read_members()
        steps = []
        for rank in sorted({ring.rank for ring in self._rings.values()}):
            if rank not in self._finders:
                self._finders[rank] = StepFinder(rank, self._sizes)
            steps += self._finders[rank].feed(self._collect(rank))
        return steps

    def new_memberships(self) -> list[Membership]:
        self._discover()
        self._read_members()
        members, self._new_members = self._new_members, []
        return members

    def positions(self) -> list[Position]:
        self._discover()
        positions = []
        for ring in self._rings.values():
            for lane in ring.lanes().tolist():
                ready, communicator, _, _, _, peer, kind, clock, issued, entered, finished = lane
                if ready and kind < LaneKind.MEMBER:
                    # An NCCL call is entered as it is issued, so the probe counts it only once.
                    counts = (issued, issued if clock == Clock.ENQUEUE else entered, finished)
                    positions.append(Position(ring.rank, communicator, peer, kind, clock, *counts))
        return positions

    def calls_seen(self) -> int:
        """Also empties rings that are filling up, so that a long step loses nothing."""
        self._discover()
        total = 0
        for ring in self._rings.values():
            written, dropped, unread = ring.counts()
            total += written + dropped
            if unread > ring.capacity // 4:
                records = self._collect(ring.rank)
                self._discarded += max(0, len(records) - MAX_HISTORY)
                self._held[ring.rank] = records[-MAX_HISTORY:]
        return total

    def dropped(self) -> int:
        self._discover()
        return self._discarded + sum(ring.counts()[1] for ring in self._rings.values())

    def set_device_timing(self, on: bool) -> None:
        """Each worker follows at its next NCCL call."""
        self._device_timing = on
        self._discover()
        for ring in self._rings.values():
            ring.set_device_timing(on)

    def close(self) -> None:
        """Unmaps the rings. Their files belong to whoever made the directory."""
        if self._device_timing:
            self.set_device_timing(False)
        self._directory = None
        self._rings.clear()
        self._held.clear()
        self._finders.clear()

    def _discover(self) -> None:
        if self._directory is None:
            return
        try:
            names = os.listdir(self._directory)
        except OSError:
            return
        for name in names:
            if name not in self._rings and name.endswith(SUFFIX):
                ring = RingReader.open(self._directory / name)
                if ring is not None:
                    self._rings[name] = ring
                    if self._device_timing:
                        ring.set_device_timing(True)

    def _collect(self, rank: int) -> np.ndarray:
        """The rank's successful transfers that have not been handed on yet."""
        parts = [self._held.pop(rank, NO_RECORDS)]
        parts += [ring.drain() for ring in self._rings.values() if ring.rank == rank]
        parts = [part for part in parts if len(part)]
        if not parts:
            return NO_RECORDS
        records = parts[0]
        if len(parts) > 1:
            records = join(parts)
            records = records.take(records["end_ns"].argsort(kind="stable"))
        return select(records, (records["op"] < _FIRST_IDLE_OP) & (records["error"] == 0))

    def _read_members(self) -> None:
        for name, ring in self._rings.items():
            for lane in ring.lanes(self._lanes_read[name]).tolist():
                ready, communicator, rank, group_rank, size = lane[:5]
                if not ready:
                    break
                self._lanes_read[name] += 1
                member = Membership(communicator, group_rank, size, rank)
                if 0 <= group_rank < size and rank >= 0 and member not in self._members:
                    self._members.add(member)
                    self._new_members.append(member)
                    self._sizes[communicator] = size
