"""The present level of noisy measurements that now and then jump."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from failslow.measure.device_ids import padded
from failslow.measure.speed_drift import despiked, noise_of

WINDOW = 24
# A change is a jump when it exceeds three times the noise, kept between these shares.
SMALLEST_JUMP, CERTAIN_JUMP = 0.04, 0.3


@dataclass(frozen=True)
class Level:
    value: np.ndarray
    """NaN where nothing was ever measured."""
    error: np.ndarray
    """The standard error, as a share of the value."""
    moving: np.ndarray
    """Where the latest sample has jumped away from the value."""


class LevelFilter:
    """Many series at once. A spike is ignored, and a jump is followed from its second sample."""

    def __init__(self) -> None:
        self._samples: deque[np.ndarray] = deque(maxlen=WINDOW)

    def __len__(self) -> int:
        return len(self._samples)

    def add(self, values: np.ndarray) -> None:
        """A series that is NaN keeps its last value."""
        known = np.isfinite(values) & (values >= 0)
        if known.any():
            last = padded(self._samples[-1], len(values)) if self._samples else np.nan
            self._samples.append(np.where(known, values, last).astype(np.float32))

    def clear(self) -> None:
        self._samples.clear()

    def level(self, size: int, select: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Level:
        """Of the `size` series that `select` takes from each sample."""
        if not self._samples:
            return Level(np.full(size, np.nan), np.zeros(size), np.zeros(size, bool))
        samples = np.array([select(sample) for sample in reversed(self._samples)])
        for age in range(1, len(samples)):
            np.copyto(samples[age], samples[age - 1], where=np.isnan(samples[age]))
        noise, latest = noise_of(samples), samples[0]
        samples = despiked(samples)
        jump = 1 + np.clip(3 * noise, SMALLEST_JUMP, CERTAIN_JUMP)
        near = (samples <= samples[0] * jump) & (samples * jump >= samples[0])
        since_jump = np.logical_and.accumulate(near, axis=0)
        count = np.maximum(since_jump.sum(axis=0), 1)
        value = (samples * since_jump).sum(axis=0, dtype=float) / count
        moving = (latest > value * jump) | (latest * jump < value)
        return Level(value, noise / np.sqrt(count + 1), moving)
