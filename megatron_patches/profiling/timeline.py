"""One step of one rank: when its spans and its waits began and ended, and what they add up to."""

import bisect
import collections
import itertools
import time
from collections.abc import Iterable
from typing import Literal

import torch

from failslow.measure.step import PartColumn
from megatron_patches.profiling import gloo_probe

Span = Literal["forward_ms", "backward_ms", "layer_ms", "optimizer_ms", "data_ms", PartColumn]
Wait = Literal["wait", "side_wait", "join"]
"""For peers, by the compute stream or by another; or by the compute stream for another stream."""

# Finished events are read and reused this often, so a long step needs no more than are in flight.
_READ_PERIOD = 512


def working_ns() -> int:
    """A host clock that stands still while the rank waits for its peers."""
    return time.monotonic_ns() - gloo_probe.blocked_ns()


class _Union:
    """Intervals, of which overlapping parts count once."""

    def __init__(self, intervals: Iterable[tuple[float, float]]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            elif end > start:
                self._starts.append(start)
                self._ends.append(end)
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        self._sums = list(itertools.accumulate(lengths))

    def within(self, start: float, end: float) -> float:
        return self._before(end) - self._before(start)

    def _before(self, moment: float) -> float:
        last = bisect.bisect(self._starts, moment) - 1
        return self._sums[last] - max(0, self._ends[last] - moment) if last >= 0 else 0


class Timeline:
    """On the host's clock. The first mark is the step's start, and the last its end."""

    def __init__(self) -> None:
        self.marks = 0
        self.intervals: list[tuple[Span | Wait, int, int]] = []
        """Each from one mark to another."""
        self.measured: dict[str, float] = {}
        """What else belongs to this step, by column of RANK_ROW."""
        self._times: list[float] = []

    def mark(self, stream: "torch.cuda.Stream | None") -> int:
        self._note(stream)
        self.marks += 1
        return self.marks - 1

    def _note(self, stream: "torch.cuda.Stream | None") -> None:
        self._times.append(working_ns() / 1e6)

    def totals(self) -> dict[str, float]:
        """Each span's time without its waits, and the time that is neither a span nor a wait."""
        times = self._times
        spans: dict[str, list[tuple[float, float]]] = collections.defaultdict(list)
        for kind, start, end in self.intervals:
            spans[kind].append((times[start], times[end]))
        waits, side_waits = spans.pop("wait", []), _Union(spans.pop("side_wait", []))
        # Another stream's wait costs nothing until the compute stream needs that stream.
        waits += [(at, at + side_waits.within(at, end)) for at, end in spans.pop("join", [])]
        waiting = _Union(waits)
        totals = {
            span: max(0, sum(end - start - waiting.within(start, end) for start, end in parts))
            for span, parts in spans.items()
        }
        if "forward_ms" in totals:
            totals["compute_ms"] = totals["forward_ms"] + totals.get("backward_ms", 0)
            known = _Union(itertools.chain(waits, *spans.values()))
            totals["host_ms"] = max(0, times[-1] - times[0] - known.within(times[0], times[-1]))
        return totals


class DeviceTimeline(Timeline):
    """On the GPU's clock, where the host's work shows only as far as it leaves the GPU idle.

    Events are reused, only ever queried, and never waited for.
    """

    def __init__(self, spare: list[torch.cuda.Event]) -> None:
        super().__init__()
        self._spare = spare
        self._unread: collections.deque[torch.cuda.Event] = collections.deque()
        self._first: torch.cuda.Event | None = None

    def _note(self, stream: "torch.cuda.Stream | None") -> None:
        if self.marks % _READ_PERIOD == 0:
            self.read()
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(stream)
        self._unread.append(event)

    def read(self) -> bool:
        """Take the times of the marks that the GPU has passed. True if that is all of them."""
        while self._unread and self._unread[0].query():
            event = self._unread.popleft()
            if self._first is None:
                self._first = event
                self._times.append(0)
            else:
                self._times.append(self._first.elapsed_time(event))
                self._spare.append(event)
        return not self._unread

    def release(self) -> None:
        """Give the events back: destroying one can block while the GPU is stuck."""
        self._spare += self._unread
        if self._first is not None:
            self._spare.append(self._first)
