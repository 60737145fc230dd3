"""Finds steps that wait for Python's garbage collector, on whichever rank it runs."""

from collections import deque
from typing import NamedTuple

import numpy as np

from failslow.detect.finding import Finding
from failslow.measure.step import Step

WINDOW, MIN_STEPS, MIN_PAUSES = 100, 12, 3
# As shares of a step: a pause that counts, and the cost at which an episode begins and ends.
NOTABLE, COSTLY, STILL_COSTLY = 0.02, 0.03, 0.015
# Pauses that vary by less than this share of their mean cannot be held against the step times.
MIN_VARIATION = 0.25


class _GarbageSample(NamedTuple):
    step: int
    time_ms: float
    pause_ms: float
    """The longest of any rank, which the others wait for."""
    rank: int
    together: bool
    """Most ranks paused for about as long."""


class GarbageWatch:
    def __init__(self) -> None:
        self.finding: Finding | None = None
        self._samples: deque[_GarbageSample] = deque(maxlen=WINDOW)

    def forget_steps(self) -> None:
        self._samples.clear()

    def add(self, step: Step) -> None:
        if step.ranks is None or not np.isfinite(step.ranks["gc_ms"]).any():
            return
        pauses = np.nan_to_num(step.ranks["gc_ms"], posinf=0.0).clip(0, step.time_ms)
        longest = float(pauses.max())
        rank = int(step.ranks["rank"][pauses.argmax()])
        together = bool(np.mean(pauses > longest / 2) > 0.75)
        self._samples.append(_GarbageSample(step.step, step.time_ms, longest, rank, together))
        if len(self._samples) >= MIN_STEPS:
            self.finding = self._judge()

    def _judge(self) -> Finding | None:
        samples = list(self._samples)
        notable = [at for at, each in enumerate(samples) if each.pause_ms > NOTABLE * each.time_ms]
        if len(notable) < MIN_PAUSES:
            return None
        calm_steps = len(samples) - 1 - notable[-1]
        if calm_steps >= max(MIN_STEPS, 3 * np.diff(notable).max()):
            return None
        since = samples[min(notable[0], len(samples) - MIN_STEPS) :]
        cost = sum(each.pause_ms for each in since) / sum(each.time_ms for each in since)
        cost *= _response(samples)
        if cost < (STILL_COSTLY if self.finding else COSTLY):
            return None
        paused = [samples[at] for at in notable]
        worst = max(paused, key=lambda each: each.pause_ms)
        together = 2 * sum(each.together for each in paused) > len(paused)
        evidence = (
            f"Python's garbage collector held up {len(paused)} of the last {len(since)} steps, "
            f"for up to {worst.pause_ms:.0f} ms (on rank {worst.rank}).",
            "The ranks collect in the same steps."
            if together
            else "The ranks collect at different times, and all wait for each one.",
        )
        return Finding("garbage_collection", paused[0].step, (), evidence, min(cost, 0.9))


def _response(samples: list[_GarbageSample]) -> float:
    """The share of a pause that shows in its step. A GPU works on while it has kernels queued."""
    times, pauses = np.array([(each.time_ms, each.pause_ms) for each in samples]).T
    if pauses.std() < MIN_VARIATION * pauses.mean():
        return 1.0
    return float(np.clip(np.cov(times, pauses, bias=True)[0, 1] / pauses.var(), 0, 1))
