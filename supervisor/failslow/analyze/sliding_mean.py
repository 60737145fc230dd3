"""Recovers step times from NeMo's timer, which may give the mean of its last few steps.

No log says how many. The slow first step does: it fades as 1/2, 1/3, ... and then drops out.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from statistics import median

from failslow.analyze.source import Reading, StepSource

_WINDOWS = range(2, 11)


def undo_sliding_means(readings: Iterable[Reading], source: StepSource) -> Iterator[Reading]:
    for _, run in groupby(readings, lambda reading: reading.step.generation):
        head = list(islice(run, 2 * _WINDOWS[-1] + 2))
        misfit, window = min((_misfit(head, window), window) for window in _WINDOWS)
        whole = chain(head, run)  # noqa: B031 (it goes on after the head)
        if misfit < 0.5:
            source.note(f"The timer gives means of {window} steps, which were undone")
            yield from _undone(whole, window)
        else:
            yield from whole


def _misfit(head: list[Reading], window: int) -> float:
    """How uneven the first steps are as means of this many, over how uneven they are as given."""
    head = head[: 2 * window + 2]
    if len(head) < window + 3 or head[-1].step.step - head[0].step.step >= len(head):
        return math.inf
    usual = median(reading.step.time_ms for reading in head[window:])
    given, undone = (
        sum(abs(reading.step.time_ms - usual) for reading in islice(series, 1, None))
        for series in (head, _undone(head, window, mend=False))
    )
    return undone / given if head[0].step.time_ms > 1.1 * usual and given else math.inf


def _undone(readings: Iterable[Reading], window: int, mend: bool = True) -> Iterator[Reading]:
    """With `mend`, the mean stands for a time below zero, which otherwise shows a wrong window."""
    earlier: deque[float] = deque(maxlen=window - 1)
    previous = None
    for step, loss in readings:
        mean = step.time_ms
        if previous is not None and step.step != previous + 1:
            earlier.extend([mean] * window)
        previous = step.step
        excess = len(earlier) * mean - sum(earlier)
        # A mean has three digits, and errors would echo for ever: drop what rounding explains.
        rounding = window / 2 * 10.0 ** (math.floor(math.log10(mean)) - 2)
        time_ms = mean + math.copysign(max(0.0, abs(excess) - rounding), excess)
        earlier.append(time_ms if time_ms > 0 else mean)
        yield Reading(replace(step, time_ms=earlier[-1] if mend else time_ms), loss)
