"""Devices whose speed drifts to and fro by itself, as on a shared host.

A plan outlasts such a phase, so it is made for each device's average and not its present speed.
"""

from collections import deque
from collections.abc import Mapping

import numpy as np

from failslow.plan.track import NOISE_SERIES, Level, despiked, noise_of

REMEMBERED, AVERAGED, FEWEST_SAMPLES = 128, 48, 12
LEAST_WANDER, MOST_WANDER = 0.04, 0.25
# In units of the wander: a change that is more than a phase, and the error of an average.
LASTING_CHANGE, AVERAGE_ERROR = 2.5, 1 / 3


class Wander:
    def __init__(self) -> None:
        self._watched: deque[np.ndarray] = deque(maxlen=REMEMBERED)
        self._latest: deque[tuple[int, np.ndarray]] = deque(maxlen=AVERAGED)

    def add(self, step: int, slot_ms: np.ndarray) -> None:
        costs = slot_ms.astype(np.float32)
        self._watched.append(costs[:NOISE_SERIES].copy())
        self._latest.append((step, costs))

    def clear(self) -> None:
        self._watched.clear()
        self._latest.clear()

    def averaged(self, present: Level, slow_since: Mapping[int, int]) -> Level | None:
        """None if speeds hold still. A slot in `slow_since` is averaged from that step on."""
        size = self._size()
        if size < LEAST_WANDER:
            return None
        steps = np.array([step for step, _ in reversed(self._latest)])
        costs = despiked(np.array([costs for _, costs in reversed(self._latest)]))
        first_step = np.zeros(len(present.value))
        first_step[list(slow_since)] = list(slow_since.values())
        alike = ~(np.abs(np.log(costs / present.value)) > LASTING_CHANGE * size)
        alike &= steps[: len(costs), None] >= first_step
        counted = np.logical_and.accumulate(alike, axis=0) & np.isfinite(costs)
        total = present.value + np.where(counted, costs, 0).sum(axis=0)
        error = np.hypot(present.error, AVERAGE_ERROR * size)
        return Level(total / (1 + counted.sum(axis=0)), error, present.moving)

    def _size(self) -> float:
        """The typical device's relative spread, less what is only noise from step to step."""
        if len(self._watched) < FEWEST_SAMPLES:
            return 0.0
        costs = np.array(self._watched)
        costs = costs[:, np.isfinite(costs).all(axis=0)]
        if not costs.size:
            return 0.0
        smooth = np.log(despiked(costs))
        # Only what came back counts: a warm-up, or a fault on every device, goes one way.
        fallen = np.maximum.accumulate(smooth) - smooth
        risen = smooth - np.minimum.accumulate(smooth)
        swings = np.minimum(*(np.quantile(each, 0.9, axis=0) for each in (fallen, risen)))
        spread = float(np.quantile(swings, 0.5, method="lower")) / 2
        return min(max(spread**2 - (1.5 * noise_of(costs)) ** 2, 0) ** 0.5, MOST_WANDER)
