"""What each recovery from a failure lost. A running job and its log folder are judged alike."""

import bisect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from failslow.protocol.status import Recovery

FAILURES = ("worker_failed", "hang_detected", "loss_not_finite", "loss_diverged")


@dataclass
class GenerationSpan:
    """When a generation's steps began and ended."""

    began: float
    first_ended: float
    ended: float = 0
    last_step: int = 0
    routine_steps: int = 0
    routine_seconds: float = 0


class Start(NamedTuple):
    """From a `generation_started` event."""

    generation: int
    step: int
    source: str
    lost_steps: int | None
    after_failure: bool


class LoggedStep(NamedTuple):
    generation: int
    step: int
    seconds: float
    ended: float
    routine: bool


def add_step(spans: dict[int, GenerationSpan], step: LoggedStep) -> None:
    if not (span := spans.get(step.generation)):
        span = spans[step.generation] = GenerationSpan(step.ended - step.seconds, step.ended)
    span.ended, span.last_step = step.ended, step.step
    span.routine_steps += step.routine
    span.routine_seconds += step.routine * step.seconds


def find_recoveries(starts: Iterable[Start], spans: Mapping[int, GenerationSpan]) -> list[Recovery]:
    stepped, found = sorted(spans), list[Recovery]()
    for start in starts:
        index = bisect.bisect_left(stepped, start.generation)
        before = spans[stepped[index - 1]] if index else None
        lost_steps = max(start.lost_steps or 0, before.last_step - start.step if before else 0)
        known = bool(before or lost_steps or not start.step)
        if start.lost_steps is None and start.source == "nothing":
            # The script may have resumed by its own means.
            lost_steps, known = 0, False
        # A node 0 that dies logs no failure.
        unplanned = start.after_failure or lost_steps or start.source == "snapshot"
        if start.source == "live" or not unplanned:
            continue
        # Workers that fail before a step lose nothing more. The recovery just takes longer.
        if found and found[-1].generation > (stepped[index - 1] if index else 0):
            lost_steps = max(lost_steps, found.pop().lost_steps or 0)
        seconds = None
        if before and index < len(stepped):
            usual = before.routine_seconds / max(1, before.routine_steps)
            pause = spans[stepped[index]].first_ended - before.ended - usual
            seconds = round(max(0, pause) + lost_steps * usual, 3)
        found.append(
            Recovery(
                generation=start.generation,
                step=start.step,
                source=start.source,
                lost_steps=lost_steps if known else None,
                lost_seconds=seconds,
            )
        )
    return found


class RecoveryWatch:
    """Follows a running job through its event log's entries."""

    def __init__(self) -> None:
        self._starts: list[Start] = []
        self._spans: dict[int, GenerationSpan] = {}
        self._failed = False
        self.recoveries: list[Recovery] = []

    def event(self, entry: Mapping[str, Any]) -> None:
        self._failed |= entry["event"] in FAILURES
        if entry["event"] == "generation_started":
            fields = (entry["generation"], entry["step"], entry["source"], entry.get("lost_steps"))
            self._starts.append(Start(*fields, self._failed))
            self._failed, self.recoveries = False, find_recoveries(self._starts, self._spans)

    def step(self, entry: Mapping[str, Any]) -> None:
        generation, seconds = entry["generation"], entry["time_ms"] / 1000
        ended = datetime.fromisoformat(entry["timestamp"]).timestamp()
        is_first = generation not in self._spans
        add_step(
            self._spans, LoggedStep(generation, entry["step"], seconds, ended, entry["routine"])
        )
        if is_first:
            self.recoveries = find_recoveries(self._starts, self._spans)
