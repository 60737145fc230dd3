"""Find the rate at which snapshots can be copied between nodes, from its effect on the step."""

import statistics

FIRST_RATE, LEAST_RATE = 1e9, 2e7
"""In bytes a second."""
# Of the 1% that snapshots may cost, taking them has the rest.
_AFFORDABLE = 0.003
_SAMPLES, _FIRST_WINDOW, _LONGEST_WINDOW = 5, 20, 320
# From the median deviation of one step to the error of a median.
_ERROR_A_DEVIATION = 1.86


class CopyRate:
    """Steps during a copy are compared with those between copies."""

    def __init__(self, rate: float = FIRST_RATE) -> None:
        self.rate = rate
        self._window = _FIRST_WINDOW
        self._quiet: list[float] = []
        self._busy: list[tuple[float, float]] = []
        self._harmful = float("inf")
        """The lowest rate that is known to slow training."""

    @property
    def resting(self) -> bool:
        """No copy is to begin, as there are too few steps to compare with."""
        return len(self._busy) >= self._window and len(self._quiet) < self._least_quiet

    @property
    def _least_quiet(self) -> int:
        return max(_SAMPLES, self._window // 8)

    def add(self, step_ms: float, reached: float) -> None:
        """`reached` is the rate of the copy during that step, and 0 with none."""
        if reached:
            self._busy.append((step_ms, reached))
        else:
            self._quiet.append(step_ms)
        steps = len(self._busy) + len(self._quiet)
        if len(self._busy) >= _SAMPLES and len(self._quiet) >= self._least_quiet:
            if steps >= self._window:
                self._judge()
        elif not self._busy:
            del self._quiet[: -self._window]

    def _judge(self) -> None:
        cost, doubt = self._cost()
        speed = min(self.rate, statistics.median(reached for _, reached in self._busy))
        before = self.rate
        if cost - doubt > _AFFORDABLE:
            self._harmful, self.rate = speed, max(LEAST_RATE, speed / 2)
        elif cost < _AFFORDABLE:
            # Twice a rate that was not reached would say nothing. Other traffic comes and goes,
            # so a harmful rate is tried again, though slowly.
            self._harmful *= 1.05
            self.rate = max(self.rate, min(2 * speed, 0.75 * self._harmful))
        elif self._window < _LONGEST_WINDOW:
            self._window *= 2  # More steps may tell.
            return
        steady = 0.8 < self.rate / before < 1.2
        self._window = min(_LONGEST_WINDOW, 2 * self._window) if steady else _FIRST_WINDOW
        self._busy, self._quiet = [], []

    def _cost(self) -> tuple[float, float]:
        """As a share of all the time, with two standard errors."""
        busy, quiet = [ms for ms, _ in self._busy], self._quiet
        during, usual = statistics.median(busy), statistics.median(quiet)
        deviations = [abs(ms - usual) for ms in quiet] + [abs(ms - during) for ms in busy]
        error = statistics.median(deviations) * (1 / len(quiet) + 1 / len(busy)) ** 0.5
        scale = len(busy) / (len(busy) + len(quiet)) / usual
        return (during - usual) * scale, 2 * _ERROR_A_DEVIATION * error * scale
