"""Limit how often alerts go out, without losing the latest news. It is told the time."""

import math
from collections.abc import Mapping
from typing import Any

BURST = 5
REFILL_SECONDS = 300

Alert = Mapping[str, Any]


class AlertQueue:
    """Each kind of event has a limit of its own, so a flood of one hides no other.

    Over the limit, only the newest of a kind waits. Its `held_back` counts those that it replaced.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[float, Alert]] = []
        self._full_at: dict[str, float] = {}
        """When each kind has its whole burst again."""

    def add(self, alert: Alert, now: float) -> None:
        kind = alert["event"]
        same = [i for i, (_, each) in enumerate(self._waiting) if each["event"] == kind]
        # A destination that hangs can make them pile up within the limit too.
        if same and (self._waiting[same[-1]][0] > now or len(same) > BURST):
            due, replaced = self._waiting.pop(same[-1])
            alert = {**alert, "held_back": replaced.get("held_back", 0) + 1}
        else:
            full_at = self._full_at[kind] = max(now, self._full_at.get(kind, now)) + REFILL_SECONDS
            due = full_at - BURST * REFILL_SECONDS
        self._waiting.append((due, alert))

    def take(self, now: float) -> Alert | None:
        """The oldest that is due."""
        for index, (due, _) in enumerate(self._waiting):
            if due <= now:
                return self._waiting.pop(index)[1]
        return None

    @property
    def next_due(self) -> float:
        return min((due for due, _ in self._waiting), default=math.inf)

    def drop(self) -> int:
        """Returns how many events will now never be told."""
        waiting, self._waiting = self._waiting, []
        return sum(1 + alert.get("held_back", 0) for _, alert in waiting)
