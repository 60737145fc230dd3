"""Join the nodes' summaries into whole steps, in order and once each."""

import dataclasses
import statistics
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from failslow.layout import Layout, Plan
from failslow.measure import RANK_ROW, TRAFFIC_ROW, Step
from failslow.probe.monitor import Membership
from failslow.probe.topology import Topology
from failslow.protocol import Directives, Facts, Memberships, StepSummary

# How far a late node may fall behind before steps go on without it.
_MOST_WAITING_SUMMARIES = 20_000
_MOST_WAITING_STEPS = 500


@dataclass(frozen=True)
class FinishedStep:
    measured: Step
    loss: float | None
    tokens: int | None
    ended_at: float
    whole: bool
    """Every node reported it."""


class StepJoiner:
    """One generation's."""

    def __init__(
        self, layout: Layout, nnodes: int, generation: int, plan: Plan, after: int
    ) -> None:
        self.generation, self.plan, self.topology = generation, plan, Topology(layout)
        self._layout, self._nnodes, self._latest = layout, nnodes, after
        self._most_waiting = min(_MOST_WAITING_STEPS, max(8, _MOST_WAITING_SUMMARIES // nnodes))
        self._waiting: dict[int, dict[int, StepSummary]] = defaultdict(dict)
        self._micro_batches: dict[int, tuple[int, ...]] = {}

    def note(self, directives: Directives) -> None:
        self._micro_batches[directives.serial] = directives.micro_batches

    def learn(self, facts: Facts) -> None:
        """A script's layers and layout are known only once it has started."""
        self.plan = dataclasses.replace(facts.plan, placement=self.plan.placement)
        self._latest = min(self._latest, facts.step)
        if facts.layout != self._layout:
            self._layout, self.topology = facts.layout, Topology(facts.layout)

    def add_memberships(self, memberships: Memberships) -> None:
        if memberships.generation == self.generation:
            rows = (row for row in memberships.rows if len(row) == len(Membership._fields))
            self.topology.add(Membership(*row) for row in rows)

    def add(self, summary: StepSummary) -> list[FinishedStep]:
        if summary.generation != self.generation or summary.step <= self._latest:
            return []
        if len(summary.ranks) % RANK_ROW.itemsize or len(summary.traffic) % TRAFFIC_ROW.itemsize:
            return []
        self._waiting[summary.step][summary.node] = summary
        if len(self._waiting[summary.step]) == self._nnodes:
            return self.flush(summary.step)
        return self.flush(min(self._waiting)) if len(self._waiting) > self._most_waiting else []

    def flush(self, through: float = float("inf")) -> list[FinishedStep]:
        due = sorted(step for step in self._waiting if step <= through)
        return [self._join(list(self._waiting.pop(step).values())) for step in due]

    def _join(self, parts: list[StepSummary]) -> FinishedStep:
        first, whole = parts[0], len(parts) == self._nnodes
        self._latest = first.step
        counts, known = self._micro_batches.get(first.applied), self.plan.micro_batches
        # A script ignores a saved distribution that no longer fits its batch.
        if counts and (len(counts), sum(counts)) == (len(known), sum(known)):
            self.plan = dataclasses.replace(self.plan, micro_batches=counts)
        self._micro_batches = {s: c for s, c in self._micro_batches.items() if s >= first.applied}
        ranks = np.frombuffer(b"".join(part.ranks for part in parts), RANK_ROW)
        losses = [part.loss for part in parts if part.loss is not None]
        measured = Step(
            step=first.step,
            time_ms=statistics.fmean(part.time_ms for part in parts),
            generation=self.generation,
            routine=all(part.routine for part in parts),
            batch_size=first.batch_size,
            plan=self.plan,
            ranks=ranks.take(ranks["rank"].argsort()),
            traffic=np.frombuffer(b"".join(part.traffic for part in parts), TRAFFIC_ROW),
            communicators=self.topology.communicators,
        )
        ended_at = max(part.ended_at for part in parts)
        loss = statistics.fmean(losses) if losses else None
        return FinishedStep(measured, loss, first.tokens, ended_at, whole)
