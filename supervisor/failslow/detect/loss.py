"""Notice when the loss jumps far above its recent course."""

import collections
import itertools
import math
import statistics

_WINDOW, _MIN_SAMPLES, _LEVEL_SAMPLES = 100, 20, 9
_MIN_RISE = 0.25
"""As a share of the recent loss."""
_NOISE_FACTOR = 3
"""Times the change between steps that only one step in 20 exceeds: 8 deviations of normal noise."""
_CALM_STEPS = 10
"""A spike is over after this many steps without a rise."""


class SpikeWatch:
    def __init__(self) -> None:
        self._losses: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._latest_step = -1
        self._steps_until_calm = 0

    def add(self, step: int, loss: float) -> str | None:
        """Returns a warning when a spike begins. Steps that are made again are not judged twice."""
        if step <= self._latest_step or not math.isfinite(loss):
            return None
        self._latest_step = step
        level, in_spike = self._level_below(loss), self._steps_until_calm > 0
        self._losses.append(loss)
        self._steps_until_calm = self._steps_until_calm - 1 if level is None else _CALM_STEPS
        if level is None or in_spike:
            return None
        return (
            f"The loss jumped from about {level:.4g} to {loss:.4g} at step {step}. Training goes "
            "on. If it stays high, look at that step's data and at the learning rate"
        )

    def _level_below(self, loss: float) -> float | None:
        """The recent loss, if this one is far above it."""
        if len(self._losses) < _MIN_SAMPLES:
            return None
        level = statistics.median(itertools.islice(reversed(self._losses), _LEVEL_SAMPLES))
        if loss - level <= _MIN_RISE * abs(level):
            return None
        # Small batches give a long upper tail, which is no longer one on a log scale.
        scale = math.log if min(self._losses) > 0 else float
        changes = sorted(abs(b - a) for a, b in itertools.pairwise(map(scale, self._losses)))
        noise = changes[len(changes) * 19 // 20]
        return level if scale(loss) - scale(level) > _NOISE_FACTOR * noise else None
