"""Finds sustained slowdowns in a series of step times.

All values are logarithms of times, so a difference of 0.05 is about 5%.
"""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from failslow.detect.stats import MAD_TO_SIGMA

# The least rise worth reporting, by window length: the shorter a slowdown, the worse it must be.
LEAST_RISE = {4: 0.14, 8: 0.11, 16: 0.06, 24: 0.04, 48: 0.04}
SHORTEST = min(LEAST_RISE)
DRIFT_WINDOW = 64
LEAST_DRIFT = 0.07
STANDARD_ERRORS = 4.5
LEAST_HISTORY = 6
MOST_HISTORY = 512
MOST_BLOCKS = 256
# An episode lasts while steps stay this far above the healthy level.
LEAST_REMAINDER = 0.025


def _midmean(values: list[float]) -> float:
    """The mean of the middle half: deaf to spikes, yet steady where times fall in two bands."""
    cut = len(values) // 4
    middle = sorted(values)[cut : len(values) - cut]
    return sum(middle) / len(middle)


def _jitter(values: np.ndarray) -> float:
    """The standard deviation that successive differences imply, which drift does not inflate."""
    return float(np.median(np.abs(np.diff(values)))) * MAD_TO_SIGMA / math.sqrt(2)


@dataclass
class Slowdown:
    first_step: int
    last_step: int
    """The latest step that still looked slow."""
    level: float
    margin: float
    """How far above `level` a step still counts as slow."""
    recovery: float = 0.0


class StepTimeWatch:
    """Learns one run's level and noise, and compares windows of several lengths with them."""

    def __init__(self) -> None:
        self.slowdown: Slowdown | None = None
        self.last_ended: Slowdown | None = None
        self._history: list[float] = []
        self._steps: deque[int] = deque(maxlen=2 * DRIFT_WINDOW)
        self._recovering: list[tuple[int, float]] = []
        self._scale = 0.0
        self._level: float | None = None
        self._noise = self._spread = 0.0
        self._thresholds: dict[int, float] = {}
        self._until_refresh = 0
        # Levels of long blocks, thinned so that they always span the whole run.
        self._blocks: list[float] = []
        self._block_spacing = self._until_block = DRIFT_WINDOW
        self._best_level = self._drift_threshold = math.inf

    @property
    def healthy_ms(self) -> float | None:
        level = self.slowdown.level if self.slowdown else self._level
        return None if level is None else math.exp(level + self._scale)

    def allow_for(self, factor: float) -> None:
        """Expect steps to take `factor` times as long from now on."""
        self._scale += math.log(factor)

    def add(self, step: int, time_ms: float) -> None:
        value = math.log(time_ms) - self._scale
        if self.slowdown:
            self._follow(self.slowdown, step, value)
            return
        self._history.append(value)
        self._steps.append(step)
        self._until_refresh -= 1
        if self._until_refresh <= 0:
            self._learn()
        if self._level is not None:
            self._look_for_shift(self._level)
        if not self.slowdown and self._blocks:
            self._look_for_drift()
        self._until_block -= 1
        if not self.slowdown and self._until_block <= 0:
            self._add_block()

    def _learn(self) -> None:
        history = self._history
        del history[:-MOST_HISTORY]
        self._until_refresh = len(history) // 16
        # The points under test stay out of the baseline.
        held_out = max(SHORTEST, min(max(LEAST_RISE), len(history) // 2))
        count = len(history) - held_out
        if count < LEAST_HISTORY:
            return
        past = np.array(history[:count])
        self._level = _midmean(history[:count])
        self._spread = float(np.median(np.abs(past - self._level))) * MAD_TO_SIGMA
        self._noise = _jitter(past)
        doubt = STANDARD_ERRORS * (1 + 6 / count)
        self._thresholds = {}
        for window, least in LEAST_RISE.items():
            if window > held_out:
                break
            error = self._noise / math.sqrt(window)
            if count >= 5 * window:
                # On a shared machine whole stretches are slow together, which averages out less.
                blocks = past[count % window :].reshape(-1, window)
                error = max(error, _jitter(np.median(blocks, axis=1)) * 0.8)
            self._thresholds[window] = max(least, doubt * error * math.sqrt(1 + window / count))
        if len(history) > 2 * DRIFT_WINDOW:
            latest = history[-DRIFT_WINDOW:]
            if sorted(latest)[-DRIFT_WINDOW // 4] < self._level - max(LEAST_DRIFT, self._spread):
                # The run has become faster for good, so its older steps are no standard.
                del history[:-DRIFT_WINDOW]
                self._until_refresh = 0

    def _look_for_shift(self, level: float) -> None:
        history = self._history
        for window, threshold in self._thresholds.items():
            latest = history[-window:]
            if sum(latest) / window < level + threshold / 2:
                continue
            now = _midmean(latest)
            # What crept up is left to the drift test, whose longer window a sawtooth cannot fill.
            before = max(level, _midmean(history[-window - max(window, 16) : -window]))
            if now - level < threshold or now - before < 0.8 * threshold:
                continue
            # Most of the window must be slow, and all of the shortest: spikes come in clusters.
            quick = sorted(latest)[0 if window == SHORTEST else window * 3 // 8]
            if quick - before >= threshold * (0.7 if window == SHORTEST else 0.4):
                self._open(level, now - level, 2 * window, self._spread)
                return

    def _look_for_drift(self) -> None:
        latest = self._history[-DRIFT_WINDOW:]
        if sum(latest) / len(latest) < self._best_level + self._drift_threshold / 2:
            return
        rise = _midmean(latest) - self._best_level
        if rise >= self._drift_threshold and len(latest) == DRIFT_WINDOW:
            self._open(self._best_level, rise, 2 * DRIFT_WINDOW, rise)

    def _add_block(self) -> None:
        self._blocks.append(_midmean(self._history[-DRIFT_WINDOW:]))
        if len(self._blocks) > MOST_BLOCKS:
            del self._blocks[1::2]
            self._block_spacing *= 2
        self._until_block = self._block_spacing
        self._best_level = sorted(self._blocks)[len(self._blocks) // 4]
        error = self._noise * math.sqrt(2 / DRIFT_WINDOW)
        if len(self._blocks) >= 6:
            error = max(error, _jitter(np.array(self._blocks)))
        self._drift_threshold = max(LEAST_DRIFT, STANDARD_ERRORS * error)

    def _open(self, level: float, rise: float, reach: int, spread: float) -> None:
        """Open a slowdown from the point that best divides healthy steps from slow ones."""
        reach = min(reach, len(self._steps), len(self._history) - LEAST_HISTORY)
        gain, best_gain, length = 0.0, -math.inf, 1
        for back in range(1, reach + 1):
            gain += min(max(self._history[-back] - level, 0.0), rise) - rise / 2
            if gain > best_gain:
                best_gain, length = gain, back
        margin = max(LEAST_REMAINDER, min(rise / 2, 2 * spread))
        self.slowdown = Slowdown(self._steps[-length], self._steps[-1], level, margin)
        del self._history[-length:]
        self._steps.clear()
        self._recovering.clear()

    def _follow(self, slowdown: Slowdown, step: int, value: float) -> None:
        """Sum the evidence that steps are healthy again; noisier runs need more of it."""
        margin = slowdown.margin
        reach = max(margin, 2 * self._noise)
        slowdown.recovery += min(max(slowdown.level + margin - value, -reach), reach)
        if slowdown.recovery <= 0:
            slowdown.recovery, slowdown.last_step = 0.0, step
            self._recovering.clear()
            return
        self._recovering.append((step, value))
        del self._recovering[:-DRIFT_WINDOW]
        if slowdown.recovery >= max(4.5 * margin, 4 * self._noise**2 / margin):
            self.slowdown, self.last_ended = None, slowdown
            self._steps.extend(step for step, _ in self._recovering)
            self._history.extend(value for _, value in self._recovering)
