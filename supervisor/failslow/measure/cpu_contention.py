"""Tells a rank whose core has been taken from ranks that all share too few cores."""

import numpy as np

from failslow.measure.cost import own_ms
from failslow.measure.stats import low_median

# Time spent waiting for a core, as a share of own time: by one rank beyond the typical rank,
# and by the typical rank.
CONTENDED = 0.25
SHARED, CROWDED = 0.12, 0.3
# Where the scheduler rules compute times, ranks also differ by this much with no longer wait.
SLACK = 0.02
# They count as ruled where this share of a longer wait shows in them.
FULL_RESPONSE = 0.4


class CpuContention:
    FIELDS = (("last_wait", "<f4"), ("contended_for", "<i4"))

    def __init__(self) -> None:
        self._samples = 0
        self._sharing = self._recent_sharing = 0.0
        self._covariance = self._variance = 0.0

    @property
    def shared(self) -> bool:
        return max(self._sharing, self._recent_sharing) > SHARED

    @property
    def crowded(self) -> bool:
        return max(self._sharing, self._recent_sharing) > CROWDED

    def add(self, rows: np.ndarray, state: np.ndarray, cost: np.ndarray) -> np.ndarray:
        """Count for how long each core has been taken, and return what each rank is excused."""
        wait = np.nan_to_num(rows["cpu_wait_ms"] / own_ms(rows), posinf=0.0).clip(0)
        response = self._response(state, wait, cost)
        typical = low_median(wait.clip(max=0.9))
        self._samples += 1
        self._sharing += (typical - self._sharing) / min(self._samples, 100)
        self._recent_sharing += (typical - self._recent_sharing) / min(self._samples, 4)
        if not (self.crowded or (self.shared and len(rows) > 2)):
            state["contended_for"] = (state["contended_for"] + 1) * (wait - typical > CONTENDED)
            return np.zeros(len(rows))
        state["contended_for"] = 0
        # A rank is excused for waiting longer than the others, as far as waiting slows it.
        waited = wait * np.exp(cost - state["usual"])
        longer = np.maximum(0, waited - low_median(waited))
        weight = min(1.0, response / FULL_RESPONSE)
        return weight * (np.log1p(1.5 * longer) + SLACK * self.crowded)

    def _response(self, state: np.ndarray, wait: np.ndarray, cost: np.ndarray) -> float:
        """The share of a longer wait that shows in compute times. A GPU works on meanwhile."""
        seen = state["samples"] > 0
        longer = np.expm1(cost - state["last_cost"])[seen]
        more_wait = (wait[seen] * (1 + longer) - state["last_wait"][seen]).clip(-1, 1)
        longer = longer.clip(-np.abs(more_wait), np.abs(more_wait))
        state["last_wait"] = wait
        self._covariance = 0.995 * self._covariance + float(longer @ more_wait)
        self._variance = 0.995 * self._variance + float(more_wait @ more_wait)
        if self._variance <= 0:
            return 1.0
        return max(0.0, self._covariance / self._variance)
