"""The allowances for a host whose cores are shared. A GPU's own times need none of them."""

from collections import deque
from collections.abc import Collection

import numpy as np

from failslow.measure.cpu_contention import CpuContention
from failslow.measure.speed_drift import DRIFT_REACH, DRIFT_SAMPLES, MAX_SERIES, drift_of

REFRESH_SAMPLES = 4
# A wait for a core that skews a step's times, as a share of compute time.
DISTURBING_WAIT = 0.05


class HostNoise:
    """When it is not `on`, it excuses nothing. It still tells whose core has been taken."""

    FIELDS = CpuContention.FIELDS
    """What it keeps in each device's record."""

    def __init__(self, on: bool) -> None:
        self.on = on
        self._contention = CpuContention()
        self._costs: deque[np.ndarray] = deque(maxlen=DRIFT_SAMPLES)
        self._samples = 0
        self._reach = 0.0

    @property
    def shared(self) -> bool:
        """Whether most ranks wait for a core now and then."""
        return self.on and self._contention.shared

    @property
    def crowded(self) -> bool:
        """Whether most ranks queue for cores, which makes any of them slow at times."""
        return self.on and self._contention.crowded

    def disturbed(self, rows: np.ndarray) -> bool:
        """Whether the scheduler may have made these ranks' times uneven."""
        waited = rows["cpu_wait_ms"] > DISTURBING_WAIT * rows["compute_ms"]
        return self.crowded or (self.on and bool(waited.any()))

    def add_waits(self, rows: np.ndarray, state: np.ndarray, log_cost: np.ndarray) -> np.ndarray:
        """Return how much of each rank's cost may be only its luck with the scheduler."""
        return self._contention.add(rows, state, log_cost) * self.on

    def add_costs(self, costs: np.ndarray, left_out: Collection[int] = ()) -> None:
        """By device id. A device counts only while no remembered sample has left it out."""
        if not self.on:
            return
        sample = np.full(MAX_SERIES, np.nan, costs.dtype)
        sample[: len(costs)] = costs[:MAX_SERIES]
        sample[[each for each in left_out if each < MAX_SERIES]] = np.nan
        self._costs.append(sample)
        self._samples += 1

    def drift(self) -> float:
        """The share by which healthy devices' speeds swing to and fro by themselves."""
        return drift_of(np.array(self._costs))

    def reach(self) -> float:
        """The rise in a logarithmic cost that drift explains. Call after every sample."""
        due = self.on and self._samples % REFRESH_SAMPLES == 0
        # While no device counts, what was learned stands.
        if due and np.isfinite(self._costs).all(axis=0).any():
            self._reach = DRIFT_REACH * self.drift()
        return self._reach
