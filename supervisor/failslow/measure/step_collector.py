"""Collect each step's parts from its members, which are a node's ranks or a job's nodes."""

import math
from typing import Generic, TypeVar

Part = TypeVar("Part")

# Ranks that vote at each step's end are never further apart. So a member that lacks an older step
# has left the loop, as under DDP's join(), and a crash can cut off only this many.
_MAX_LEAD = 2


class StepCollector(Generic[Part]):
    """Its methods return the steps that are due, in order and once each, by member."""

    def __init__(self, members: int, max_waiting: int, patience: float, after: int = -1) -> None:
        """A member that is behind and silent for `patience` seconds is no longer waited for."""
        self._members, self._max_waiting, self._patience = members, max_waiting, patience
        self.latest = after
        self._waiting: dict[int, dict[int, Part]] = {}
        self._behind_since: dict[int, float] = {}
        self._idle: set[int] = set()

    def add(self, member: int, step: int, part: Part) -> list[dict[int, Part]]:
        self._behind_since.pop(member, None)
        self._idle.discard(member)
        if step <= self.latest:
            return []
        self._waiting.setdefault(step, {})[member] = part
        if self._is_complete(step):
            return self.flush(step)
        return self.flush(min(self._waiting)) if len(self._waiting) > self._max_waiting else []

    def check(self, member: int, now: float) -> list[dict[int, Part]]:
        """Call when all that the member has sent so far has been added."""
        if len(self._waiting) <= _MAX_LEAD or member in self._waiting[min(self._waiting)]:
            self._behind_since.pop(member, None)
            return []
        if now - self._behind_since.setdefault(member, now) < self._patience:
            return []
        self._idle.add(member)
        return self.flush(max(filter(self._is_complete, self._waiting), default=self.latest))

    def flush(self, through: float = math.inf) -> list[dict[int, Part]]:
        due = sorted(step for step in self._waiting if step <= through)
        self.latest = max(due, default=self.latest)
        return [self._waiting.pop(step) for step in due]

    def flush_after_crash(self) -> list[dict[int, Part]]:
        """Without the last steps, which the missing members may have died in."""
        return self.flush(max(sorted(self._waiting)[:-_MAX_LEAD], default=self.latest))

    def _is_complete(self, step: int) -> bool:
        parts = self._waiting[step]
        enough = len(parts) + len(self._idle) >= self._members
        return enough and len(parts.keys() | self._idle) >= self._members
