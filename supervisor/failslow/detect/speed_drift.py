"""Learns how far healthy devices' speeds drift to and fro by themselves."""

from collections import deque
from collections.abc import Collection

import numpy as np

from failslow.measure.speed_drift import DRIFT_REACH, DRIFT_SAMPLES, MAX_SERIES, drift_of

REFRESH_SAMPLES = 4


class DriftWatch:
    def __init__(self) -> None:
        self.reach = 0.0
        """The rise in a device's logarithmic cost that is no fault here."""
        self._costs: deque[np.ndarray] = deque(maxlen=DRIFT_SAMPLES)
        self._samples = 0

    def add(self, costs: np.ndarray, slow: Collection[int]) -> None:
        """`costs` are logarithms, by slot. A slot counts only if it has not lately been `slow`."""
        costs = np.exp(costs[:MAX_SERIES], dtype=float)
        costs[[slot for slot in slow if slot < len(costs)]] = np.nan
        if self._costs and len(self._costs[-1]) != len(costs):
            self._costs.clear()
        self._costs.append(costs)
        self._samples += 1
        if self._samples % REFRESH_SAMPLES == 0:
            samples = np.array(self._costs)
            if np.isfinite(samples).all(axis=0).any():
                self.reach = DRIFT_REACH * drift_of(samples)
