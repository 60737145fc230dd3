"""Cutting one rank's calls into steps, for a trainer that does not report its own."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from failslow.measure.step import Clock
from failslow.probe.pattern import Pattern, find_pattern, symbols_of
from failslow.probe.reader import NO_RECORDS, join, select
from failslow.probe.traffic import summarise

MAX_HISTORY = 1 << 18
# After this many steps' worth of calls without a routine step, look for a new pattern.
_LOST_AFTER_STEPS = 6


class InferredStep(NamedTuple):
    rank: int
    index: int  # type: ignore[assignment]
    """From 1. A step that held other calls too, such as a save's, is counted but not reported."""
    end_ns: int
    time_ms: float
    wait_ms: float
    """NaN with NCCL, whose calls return before the transfer."""
    traffic: np.ndarray


class StepFinder:
    """Counts from the rank's first call, so ranks agree whenever each of them finds its pattern."""

    def __init__(self, rank: int, sizes: Mapping[int, int]) -> None:
        self._rank = rank
        self._sizes = sizes
        self._pattern: Pattern | None = None
        # The calls since the last reported step, in the pieces in which they came.
        self._history = [NO_RECORDS]
        self._length = 0
        self._device = NO_RECORDS
        self._next_search = 0
        self._index = -1
        self._end_ns: int | None = None

    def feed(self, records: np.ndarray) -> list[InferredStep]:
        from_device = records["clock"] == Clock.DEVICE
        if from_device.any():
            self._device = join([self._device, records[from_device]])[-MAX_HISTORY:]
            records = select(records, ~from_device)
        if not len(records):
            return []
        self._history.append(records)
        self._length += len(records)
        steps = []
        known = self._pattern
        if known and (symbols_of(records, known.exact) == known.marker).any():
            steps = self._cut(known)
        lost = known is None or self._length > _LOST_AFTER_STEPS * known.length
        if lost and self._length >= self._next_search:
            # Searching only after the history has grown by a part keeps the total cost linear.
            self._next_search = self._length + self._length // 8
            found = find_pattern(self._calls(), self._sizes)
            # An evaluation loop repeats too, but lacks some of a training step's calls.
            if found and (known is None or found.routes >= known.routes):
                self._pattern = found
                steps += self._cut(found)
        if self._length > MAX_HISTORY:
            self._keep(self._calls()[-MAX_HISTORY // 2 :])
            self._end_ns, self._next_search = None, MAX_HISTORY
        return steps

    def _calls(self) -> np.ndarray:
        if len(self._history) > 1:
            self._history = [join(self._history)]
        return self._history[0]

    def _keep(self, calls: np.ndarray) -> None:
        self._history, self._length, self._next_search = [calls], len(calls), 0

    def _cut(self, pattern: Pattern) -> list[InferredStep]:
        calls = self._calls()
        steps = []
        start, reported, index, began_ns = 0, 0, self._index, self._end_ns
        for stop in _boundaries(symbols_of(calls, pattern.exact), pattern):
            index += 1
            end_ns = int(calls["end_ns"][stop - 1])
            if began_ns is not None and stop - start == pattern.length:
                steps.append(self._step(index, calls[start:stop], began_ns, end_ns))
                reported, self._index, self._end_ns = stop, index, end_ns
            start, began_ns = stop, end_ns
        if reported:
            self._keep(calls[reported:])
        return steps

    def _step(self, index: int, calls: np.ndarray, began_ns: int, end_ns: int) -> InferredStep:
        blocking = (calls["clock"] == Clock.BLOCKING).all()
        wait_ms = float(calls["duration_ns"].sum()) / 1e6 if blocking else float("nan")
        if len(self._device):
            arrived_ns = self._device["end_ns"]
            calls = join([calls, self._device[(arrived_ns > began_ns) & (arrived_ns <= end_ns)]])
            self._device = self._device[arrived_ns > end_ns]
        time_ms = (end_ns - began_ns) / 1e6
        traffic = summarise(self._rank, calls)
        return InferredStep(self._rank, index, end_ns, time_ms, wait_ms, traffic)


def _boundaries(symbols: np.ndarray, pattern: Pattern) -> Iterator[int]:
    """A step ends with the first marker by which all of the pattern's calls have been made."""
    expected = pattern.symbols.repeat(pattern.counts)
    places: list[np.ndarray] = []
    start = 0
    while (stop := start + pattern.length) <= len(symbols):
        usual = symbols[stop - 1] == pattern.marker
        if not (usual and np.array_equal(np.sort(symbols[start:stop]), expected)):
            places = places or [(symbols == symbol).nonzero()[0] for symbol in pattern.symbols]
            complete = start
            for at, count in zip(places, pattern.counts, strict=True):
                last = at.searchsorted(start) + count - 1
                if last >= len(at):
                    return
                complete = max(complete, int(at[last]))
            markers = places[pattern.symbols.searchsorted(pattern.marker)]
            following = markers.searchsorted(complete)
            if following == len(markers):
                return
            stop = int(markers[following]) + 1
        yield stop
        start = stop
