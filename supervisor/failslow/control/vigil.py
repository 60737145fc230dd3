"""Watch a generation's nodes for hangs and losses, and put what happens to them into words."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from failslow.config.job import Job
from failslow.control.deadlines import Deadlines
from failslow.control.journal import Journal
from failslow.control.record import Record
from failslow.control.roster import Roster
from failslow.control.windows import STEPS_TIMED_AFTER_A_HANG
from failslow.layout import Plan
from failslow.measure import Communicator
from failslow.probe.monitor import Position
from failslow.probe.stall import late_ranks
from failslow.protocol import Failure, NodeStatus, Workers

_WAITING_NOTICE_SECONDS = 15


class Vigil:
    def __init__(
        self,
        job: Job,
        record: Record,
        roster: Roster,
        journal: Journal,
        communicators: Callable[[], Mapping[int, Communicator]],
        now: float,
    ) -> None:
        self._job, self._record, self._roster, self._journal = job, record, roster, journal
        self._communicators = communicators
        self.deadlines = Deadlines(job.settings, now)
        self._overdue = ""
        self._warned_of_hang = self._warned_of_folder = False
        self._waiting_notices = 0

    def waiting_for(self, absent: list[int], seconds: float) -> None:
        if absent and seconds > _WAITING_NOTICE_SECONDS * 2**self._waiting_notices:
            self._waiting_notices += 1
            message = f"Waiting for node rank(s) {absent}"
            self._journal.event("nodes_missing", message, "warning", nodes=absent)

    def launching(self, nodes: Sequence[NodeStatus], shared: bool) -> None:
        record, self._waiting_notices = self._record, 0
        self._journal.amend({"hosts": [node.host for node in nodes]})
        if not shared and not self._warned_of_folder and self._job.kind != "script":
            self._warned_of_folder = True
            apart = [index for index, node in enumerate(nodes) if not node.shares_checkpoints]
            message = (
                f"Node(s) {apart} do not share {self._job.ckpt_dir} with node 0, so a crash will "
                "lose the run. Give --ckpt-dir a folder that all nodes share"
            )
            self._journal.event("checkpoints_not_shared", message, "warning", nodes=apart)
        hooked = self._job.kind != "script"
        if record.resume.source == "nothing" and record.furthest_step and hooked:
            message = f"No checkpoint exists, so {record.furthest_step} steps must be made again"
            self._journal.event("restarting_from_scratch", message, "warning")

    def learn_facts(self, workers: Sequence[Workers | None]) -> None:
        """Announce the generation as soon as its layers and its first step are known."""
        record, launch = self._record, self._record.order.launch
        assert launch
        facts = next((each.facts for each in workers if each and each.facts), None)
        if facts and not self._job.trainer and facts != record.facts:
            record.facts = facts
            if not record.stepped:
                record.step = facts.step
            plan = dataclasses.replace(facts.plan, placement=launch.plan.placement)
            if record.target is None and not record.stepped:
                record.plan = plan
            self._journal.amend({"layout": dataclasses.asdict(facts.layout)})
        will_tell = self._job.kind == "megatron" or (self._job.kind == "script" and record.facts)
        if not record.announced and (facts or record.stepped or not will_tell):
            record.announced = True
            self._announce(
                record.target or record.plan, facts.step if facts else launch.resume.step
            )

    def _announce(self, plan: Plan, step: int) -> None:
        record = self._record
        split = f" with layers {list(plan.layers)}" if plan.layers else ""
        self._journal.event(
            "generation_started",
            f"Generation {record.generation} starts after step {step}{split}: {record.reason}",
            generation=record.generation,
            step=step,
            reason=record.reason,
            source=record.order.launch.resume.source if record.order.launch else "nothing",
            hosts=[status.host if status else "" for status in self._roster.statuses()],
            **dataclasses.asdict(plan),
        )

    def look(self, workers: Sequence[Workers | None], now: float) -> Literal["lost", "hang"] | None:
        record, heard = self._record, [each for each in workers if each]
        assert record.order.launch
        hooked = record.facts.resumes if record.facts else self._job.kind != "script"
        if not self._job.trainer and any(w.stopped and w.stopped.finished for w in heard):
            # Nothing tells how long the script's work after its training loop should take.
            return "lost" if self._roster.absent(now) else None
        # Loading a checkpoint can take far longer than a start without one.
        start_up = f"start-up from {record.order.launch.resume.source}"
        phases = {start_up if each.phase == "startup" else each.phase for each in heard}
        activity = sum(each.activity for each in heard)
        if not hooked and activity:
            phases = {"step" if phase == start_up else phase for phase in phases}
        self.deadlines.observe(activity, phases or {start_up}, now)

        # A silent agent whose workers still train has only lost its line to Redis.
        stalled = self.deadlines.quiet(now) > max(
            self._job.settings.node_timeout, 3 * self.deadlines.step_seconds
        )
        for node in self._roster.absent(now):
            status = self._roster.status(node)
            if stalled or (status and status.leaving):
                return "lost"
        suspended = any(each.suspended for each in heard)
        overdue = self.deadlines.overdue(now, suspended)
        # With no sign of life ever, silence says nothing: the probe may simply be blind.
        if not overdue or not (hooked or activity or suspended):
            self._warned_of_hang = False
            return None
        self._overdue = f"No progress in {overdue} for {self.deadlines.quiet(now):.0f} s"
        if hooked or self._job.settings.hang_timeout:
            return "hang"
        if not self._warned_of_hang:
            self._warned_of_hang = True
            frozen = [info.rank for each in heard if each.suspended for info in each.ranks]
            message = f"{self._overdue}. With --hang-timeout, the workers would now be killed"
            self._journal.event("hang_suspected", message, "warning", ranks=frozen)
        return None

    def name_hang(self, workers: Sequence[Workers | None]) -> None:
        found = [each.diagnosis for each in workers if each and each.diagnosis]
        ranks = sorted(rank for each in found for rank in each.frozen)
        blame = f"rank(s) {ranks} had been suspended"
        if not ranks:
            rows = (row for each in found for row in each.positions)
            positions = [Position(*row) for row in rows if len(row) == len(Position._fields)]
            ranks = list(late_ranks(positions, self._communicators()))
            blame = f"rank(s) {ranks} did not enter the call that their peers wait in"
        if not ranks:
            self._record.timed_until = self._record.step + STEPS_TIMED_AFTER_A_HANG
        story = f"{self._overdue}: {blame if ranks else 'no rank stands out'}"
        self._record.suspicion = f"{story} (stacks are in {self._journal.folder.name[:-1]}*)"
        self._journal.event("hang_detected", self._record.suspicion, "warning", ranks=ranks)

    def name_failure(
        self, workers: Sequence[Workers | None], absent: list[int]
    ) -> tuple[str, Failure | None]:
        """The first failure, and not its echoes, in a sentence."""
        record, job = self._record, self._job
        failures = [failure for each in workers if each for failure in each.failures]
        first = min(failures, key=lambda f: (f.cause == "echo", f.time), default=None)
        if absent:
            assert record.order.launch
            slots = (n * job.nproc_per_node + i for n in absent for i in range(job.nproc_per_node))
            ranks = sorted(map(record.order.launch.plan.rank_in, slots))
            hosts = [status.host for node in absent if (status := self._roster.status(node))]
            story = f"Node(s) {absent} ({', '.join(hosts)}) went silent"
            self._journal.event(
                "worker_failed", story, "warning", ranks=ranks, nodes=absent, reason=story
            )
            return story, None
        if record.suspicion or not first:
            return record.suspicion or "Some workers stopped while others went on", None
        who = "The workers' launch" if first.rank is None else f"Rank {first.rank}"
        story = f"{who} failed: {first.summary} (see {first.log})"
        self._journal.event(
            "worker_failed",
            story,
            "warning",
            ranks=[] if first.rank is None else [first.rank],
            reason=first.summary,
            log=first.log,
            lines=first.lines,
        )
        return story, first
