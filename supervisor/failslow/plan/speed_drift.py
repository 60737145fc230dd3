"""Devices whose speed drifts to and fro by itself, as on a shared host.

A plan outlasts such a phase, so it is made for each device's average and not its present speed.
"""

from collections import deque
from collections.abc import Mapping

import numpy as np

from failslow.measure.speed_drift import (
    DRIFT_REACH,
    DRIFT_SAMPLES,
    MAX_SERIES,
    despiked,
    drift_of,
)
from failslow.plan.track import Level

AVERAGED = 48
# In units of the drift.
AVERAGE_ERROR = 1 / 3


class SpeedDrift:
    def __init__(self) -> None:
        self._watched: deque[np.ndarray] = deque(maxlen=DRIFT_SAMPLES)
        self._latest: deque[tuple[int, np.ndarray]] = deque(maxlen=AVERAGED)

    def add(self, step: int, slot_ms: np.ndarray) -> None:
        costs = slot_ms.astype(np.float32)
        self._watched.append(costs[:MAX_SERIES].copy())
        self._latest.append((step, costs))

    def clear(self) -> None:
        self._watched.clear()
        self._latest.clear()

    def averaged(self, present: Level, slow_since: Mapping[int, int]) -> Level | None:
        """None if speeds hold still. A slot in `slow_since` is averaged from that step on."""
        size = drift_of(np.array(self._watched))
        if not size:
            return None
        steps = np.array([step for step, _ in reversed(self._latest)])
        costs = despiked(np.array([costs for _, costs in reversed(self._latest)]))
        first_step = np.zeros(len(present.value))
        first_step[list(slow_since)] = list(slow_since.values())
        alike = ~(np.abs(np.log(costs / present.value)) > DRIFT_REACH * size)
        alike &= steps[: len(costs), None] >= first_step
        counted = np.logical_and.accumulate(alike, axis=0) & np.isfinite(costs)
        total = present.value + np.where(counted, costs, 0).sum(axis=0)
        error = np.hypot(present.error, AVERAGE_ERROR * size)
        return Level(total / (1 + counted.sum(axis=0)), error, present.moving)
