"""Decides when GPUs time every step and not one in a few, and allows for what that costs."""

import math
from collections import deque
from collections.abc import Iterable
from statistics import median, median_low

from failslow.detect.steptime import StepTimeSlowdown
from failslow.measure.step import Episode

SLOW_STEPS = 2
MIN_RISE, RISE_IN_DEVIATIONS = 0.04, 2.5
MIN_BASELINE, MAX_BASELINE = 6, 24
# An order takes a few steps to reach the ranks, and the mildest fault needs 30 samples.
MIN_WINDOW, MAX_WINDOW = 6, 40
FIRST_REST, MAX_REST = 10, 640
COST_SAMPLES = 32


class SamplingCost:
    """Timing events can slow a step. How much is learned while only some steps have them."""

    def __init__(self) -> None:
        self._previous: tuple[float, bool] | None = None
        self._plain: deque[float] = deque(maxlen=COST_SAMPLES)
        self._reporting: deque[float] = deque(maxlen=COST_SAMPLES)
        self._before: deque[float] = deque(maxlen=COST_SAMPLES)

    def discount(self, time_ms: float, has_times: bool) -> float:
        """The step's time, less the cost of sampling if it is one of a run of sampled steps."""
        previous, self._previous = self._previous, (time_ms, has_times)
        if previous is None:
            return time_ms
        previous_ms, had_times = previous
        if had_times:
            return time_ms / self._factor() if has_times else time_ms
        if not has_times:
            self._plain.append(previous_ms)
        elif self._plain:
            self._reporting.append(time_ms / self._plain[-1])
            self._before.append(previous_ms / self._plain[-1])
        return time_ms

    def _factor(self) -> float:
        if len(self._before) < 2:
            return 1.0
        # A step's times come with it or with the next, so the slower of the two was sampled.
        return max(1.0, median_low(self._reporting), median_low(self._before))


class SamplingWindows:
    """A window opens at the first slow steps, and closes with a name, with the doubt, or in time.

    After one that named nothing, only a proven slowdown can open the next without a rest.
    """

    def __init__(self) -> None:
        self.on = False
        self._recent: deque[float] = deque(maxlen=MAX_BASELINE + SLOW_STEPS)
        self._calm_ms = 0.0
        self._steps = self._rest = 0
        self._slowdown: StepTimeSlowdown | None = None
        self._named: set[tuple[str, tuple[int, ...]]] = set()

    def forget_steps(self) -> None:
        """Earlier step times are no standard for the coming ones."""
        self._recent.clear()

    def add(
        self,
        time_ms: float,
        noise: float,
        slowdown: StepTimeSlowdown | None,
        episodes: Iterable[Episode],
    ) -> None:
        self._steps += 1
        self._recent.append(time_ms)
        recent = list(self._recent)
        named = {(str(e.cause), e.ranks) for e in episodes if e.cause != "unknown"}
        newly_named, self._named = bool(named - self._named), named
        unexplained = slowdown is not None and not any(ranks for _, ranks in named)
        newly_slow, self._slowdown = unexplained and slowdown is not self._slowdown, slowdown
        if self.on:
            calm = self._steps >= MIN_WINDOW and median(recent[-3:]) < self._calm_ms
            if newly_named or (calm and not unexplained) or self._steps >= MAX_WINDOW:
                self._rest = 0 if newly_named else min(max(FIRST_REST, 2 * self._rest), MAX_REST)
                self.on, self._steps = False, 0
                self._recent.clear()
            return
        rise = max(MIN_RISE, RISE_IN_DEVIATIONS * noise)
        baseline = recent[:-SLOW_STEPS]
        usual_ms = median(baseline) if len(baseline) >= MIN_BASELINE else math.inf
        suspect = min(recent[-SLOW_STEPS:]) > usual_ms * math.exp(rise)
        if not newly_named and (newly_slow or (suspect and self._steps > self._rest)):
            if self._steps > 4 * self._rest:
                self._rest = 0
            self.on, self._steps, self._calm_ms = True, 0, usual_ms * math.exp(rise / 2)
