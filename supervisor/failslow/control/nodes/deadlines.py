"""How long each phase may go without progress, learned from the run."""

from collections.abc import Iterable

from failslow.config.settings import Settings

UNSEEN_SECONDS = 30 * 60
# How many times the longest stay so far is allowed without a warning, and the least that ever is.
_STEP_RULE = (10, 30.0)
_OTHER_RULE = (5, 120.0)
_MIN_KILL_SECONDS, _MAX_AT_RISK_SECONDS = 120, 30 * 60


class Deadlines:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings = settings
        self._longest: dict[str, float] = {}
        self.step_seconds = 0.0
        """As the trainer reports it. It stands in until a step has been watched to its end."""
        self.restart(now)

    def restart(self, now: float) -> None:
        """Nothing of an earlier generation's hang, or of a time when nobody was heard, remains."""
        self._activity, self._progress_at = -1, now
        self._phases: frozenset[str] = frozenset()
        self._unfinished: dict[str, float] = {}

    def observe(self, activity: int, phases: Iterable[str], now: float) -> None:
        """`activity` changes whenever any rank gets further."""
        if activity != self._activity:
            # While some ranks save or evaluate, the others only wait for them.
            for phase in self._phases - {"step"} or self._phases:
                self._unfinished[phase] = max(self._unfinished.get(phase, 0), self.quiet(now))
            self._activity, self._progress_at = activity, now
        self._phases = frozenset(phases)
        # Ranks enter a phase one by one, so only one that has ended says how long it takes.
        for phase in self._unfinished.keys() - (self._phases - {"step"}):
            self._longest[phase] = max(self._longest.get(phase, 0), self._unfinished.pop(phase))

    def quiet(self, now: float) -> float:
        return now - self._progress_at

    def given(self, phase: str) -> float | None:
        """The operator's own timeout."""
        return self._settings.hang_timeout if phase == "step" else self._settings.phase_timeout

    def allowed(self, phase: str) -> float:
        return self.given(phase) or self._learned(phase) or UNSEEN_SECONDS

    def kill_after(self, phase: str, at_risk: float, kills: int) -> float:
        """`at_risk` is the seconds of work that a kill would lose, after `kills` at this place."""
        if given := self.given(phase):
            return given
        learned = self._learned(phase)
        overdue = 2 * learned if learned else UNSEEN_SECONDS
        return max(overdue, _MIN_KILL_SECONDS, min(at_risk, _MAX_AT_RISK_SECONDS)) * 2**kills

    def warn_after(self, phase: str) -> float:
        return self.given(phase) or self._learned(phase) or UNSEEN_SECONDS / 2

    def _learned(self, phase: str) -> float | None:
        is_step = phase == "step"
        longest = self._longest.get(phase, self.step_seconds or None if is_step else None)
        factor, least = _STEP_RULE if is_step else _OTHER_RULE
        return None if longest is None else max(least, factor * longest)

    def overdue(self, now: float, suspended: bool) -> str | None:
        """The phase that has run out of time. A suspended worker is not busy, in any phase."""
        phase = max(self._phases, key=lambda phase: (self.allowed(phase), phase), default=None)
        if phase is None:
            return None
        allowed = self.allowed(phase)
        if suspended:
            allowed = min(allowed, self._settings.hang_timeout or _STEP_RULE[1])
        return phase if self.quiet(now) > allowed else None
