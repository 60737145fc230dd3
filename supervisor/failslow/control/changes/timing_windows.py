"""When NCCL's profiler times kernels. It costs a little, so it is on only in short windows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class _Span:
    """Both must have passed: the switch takes a moment to reach the ranks, however quick a step."""

    steps: int
    seconds: float


_FIRST_GAP, _WINDOW = _Span(2, 0), _Span(6, 3)
_GAP, _GAP_WHEN_SLOW = _Span(200, 100), _Span(14, 7)


class TimingWindows:
    """One comes early, as a healthy reference, and one as soon as a slowdown is seen."""

    def __init__(self) -> None:
        self._on = self._slow = self._had_window = False
        self._steps, self._seconds = 0, 0.0

    def advance(self, time_ms: float, slow: bool) -> bool:
        """Count a step, and say whether timing should be on."""
        self._steps += 1
        self._seconds += time_ms / 1000
        gap = _FIRST_GAP if not self._had_window else _GAP_WHEN_SLOW if slow else _GAP
        span = _WINDOW if self._on else gap
        newly_slow, self._slow = slow and not self._slow, slow
        if newly_slow or (self._steps >= span.steps and self._seconds >= span.seconds):
            self._on, self._had_window = newly_slow or not self._on, True
            self._steps, self._seconds = 0, 0.0
        return self._on
