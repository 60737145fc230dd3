"""The controller's state machine: generations start, stop, fail and follow each other.

It is told the time and reads the roster; all that it decides ends up in the record's order.
"""

from collections.abc import Callable, Mapping
from typing import Protocol

from failslow.config.job import Job
from failslow.control import outcome, recovery
from failslow.control.checkpoint_folder import CheckpointFolder
from failslow.control.launcher import CannotLaunch, Launcher
from failslow.control.membership import Roster
from failslow.control.recovery import Recovery
from failslow.control.state import Divergence, Ending, Record, Stage
from failslow.control.watchdog import Vigil
from failslow.measure.step import Communicator, Step
from failslow.protocol.orders import Failure, NodeStatus, Resume, Stop, Stopped, Workers
from failslow.runlog.event_log import Journal
from failslow.topology.layout import Plan

_DIAGNOSIS_SECONDS = 10
# A network file system may take a moment to show the token to other nodes.
_TOKEN_SECONDS = 2.5
# For workers to flush their trackers once the state is safe, and for all to report a bad step.
_LEAVING_SECONDS, _DIVERGED_SECONDS = 60, 1
# A call that an exited rank never made is given this long to turn out harmless.
_STRANDED_SECONDS = 10


class Listener(Protocol):
    def settle(self, refusal: str | None, out_of_memory: bool = False) -> None:
        """The active request has been carried out, or cannot be."""

    def ran_out_of_memory(self, plan: Plan, fallback: Plan) -> None:
        """A plan that had been in force was given up."""

    def node_replaced(self, node: int) -> None:
        """Its slots are now other hardware."""

    def generation_cleared(self) -> None:
        """Its workers are gone, and no more of its steps will be reported."""

    def communicators(self) -> Mapping[int, Communicator]:
        """The current generation's."""


class Lifecycle:
    def __init__(
        self,
        job: Job,
        record: Record,
        roster: Roster,
        vigil: Vigil,
        journal: Journal,
        listener: Listener,
        folder: CheckpointFolder,
    ) -> None:
        self._job, self._record, self._roster, self._vigil = job, record, roster, vigil
        self._journal, self._listener = journal, listener
        self._folder = folder
        self._launcher = Launcher(job, record, folder, lambda: listener.settle(None))
        self._now = 0.0

    def tick(self, now: float) -> None:
        """Go as far as the nodes' latest statuses allow."""
        self._now, record = now, self._record
        handlers: dict[Stage, Callable[[], None]] = {
            Stage.GATHERING: self._gather,
            Stage.STARTING: self._watch,
            Stage.RUNNING: self._watch,
            Stage.STOPPING: self._watch,
            Stage.DIAGNOSING: self._diagnose,
            Stage.CLEARING: self._clear,
        }
        while (stage := record.stage) in handlers:
            self._muster()
            if record.stage == stage:
                handlers[stage]()
            if record.stage == stage:
                break

    def step_finished(self, step: Step) -> None:
        record = self._record
        record.step = step.step
        if step.step > record.furthest_step:
            record.furthest_step, record.strikes, record.first_failure = step.step, 0, ""
        first = not record.stepped
        if first:
            record.stepped, record.resume, record.unreadable_since = True, Resume(), None
            record.instruct(keep_handover=0)
            if record.stage == Stage.STARTING:
                self._enter(Stage.RUNNING)
        if record.active and record.target == step.plan and (first or record.order.stop == Stop.NO):
            if record.active.action == "rebalance" or first:
                record.adopt(step.plan)
                self._listener.settle(None)

    def restart(self, stop: Stop) -> None:
        """Stop the workers in order, so that the next generation can take the record's target."""
        record = self._record
        new_split = bool(record.target and record.target.layers != record.plan.layers)
        record.instruct(stop=max(stop, record.order.stop), new_split=new_split)
        self._enter(Stage.STOPPING)

    def end(self, ending: Ending) -> None:
        """Save and exit. A signal's deadline overrides an ending that has none."""
        record = self._record
        if record.ending and (record.ending.signal or not ending.signal):
            return
        record.ending = ending
        self._journal.event("stop_requested", f"{ending.reason}: saving", reason=ending.reason)
        record.instruct(stop=Stop.SAVE, new_split=False, stop_signal=ending.signal)
        if record.stage == Stage.RUNNING:
            self._enter(Stage.STOPPING)

    def stop_declined(self, problem: str) -> None:
        """The workers could put their state nowhere, and so train on."""
        record, ending = self._record, self._record.ending
        if record.order.stop == Stop.NO or record.stage not in (Stage.STARTING, Stage.STOPPING):
            return
        if not (ending and ending.problem):
            self._journal.event("stop_declined", problem, None, step=record.step)
        if ending and ending.signal:
            # They go on trying for as long as the grace lasts.
            record.ending = ending.model_copy(update={"problem": problem})
            return
        record.ending = None
        record.instruct(stop=Stop.NO, new_split=False, stop_signal=0)
        self._enter(Stage.RUNNING if record.stepped else Stage.STARTING)
        self._give_up_target(problem)

    def exit(self, code: int, reason: str) -> None:
        self._roster.dismiss_outsiders(code, reason)
        dismissed = dict(self._roster.dismissed)
        self._record.instruct(
            intent="exit", exit_code=code, exit_reason=reason, dismissed=dismissed
        )
        self._enter(Stage.ENDED)

    def _enter(self, stage: Stage) -> None:
        self._record.stage, self._record.entered_at = stage, self._now

    def _muster(self) -> None:
        record, roster = self._record, self._roster
        roster.admit(self._now, vacancies_open=record.stage == Stage.GATHERING)
        conflicts, roster.conflicts = roster.conflicts, []
        for conflict in conflicts:
            self._journal.event("node_refused", conflict, "warning", reason=conflict)
        while roster.warnings:
            self._journal.event("arguments_differ", roster.warnings.pop(0), "warning")
        record.instruct(members=tuple(roster.members), dismissed=dict(roster.dismissed))
        if status := roster.signalled():
            number, deadline = status.signal, self._now + self._job.settings.grace
            reason = f"Stopped by signal {number} on {status.host}"
            self.end(Ending(code=128 + number, reason=reason, signal=number, deadline=deadline))
        ending = record.ending
        if conflicts and not self._under_way():
            self.exit(2, conflicts[0])
        elif ending and ending.deadline and self._now > ending.deadline:
            grace = self._job.settings.grace
            late = f"No save was done within --grace {grace:g}"
            if ending.problem:
                self.exit(1, f"{ending.reason}. {late}. {ending.problem}")
            else:
                self.exit(ending.code or 1, f"{ending.reason}. {late}")

    def _under_way(self) -> bool:
        return bool(self._record.generation) or self._roster.has_veterans()

    def _end_without_saving(self, ending: Ending) -> None:
        """No workers hold any state that could be saved."""
        saved = self._record.saved_step
        made = max(self._record.step, self._record.furthest_step)
        if made <= saved or self._job.kind == "script":
            return self.exit(ending.code, f"{ending.reason}, with nothing new to save")
        lost = f"steps {saved + 1} to {made} were lost in a failure before it"
        self.exit(ending.code if ending.signal else 1, f"{ending.reason}; {lost}")

    def _workers(self) -> list[Workers | None]:
        """By node; None where the current generation has not been heard of."""
        return [
            status.workers
            if status and status.workers.generation == self._record.generation
            else None
            for status in self._roster.statuses()
        ]

    def _gather(self) -> None:
        record, roster, now = self._record, self._roster, self._now
        absent = roster.absent(now)
        if record.ending and (absent or record.resume.source != "memory"):
            return self._end_without_saving(record.ending)
        for node in absent if self._under_way() else ():
            farewell = (1, f"Node {node} was replaced by a spare while it was cut off")
            if host := roster.swap_in_spare(node, now, farewell):
                self._announce_spare(node, host)
                return self._muster()
        if absent and now - record.entered_at > self._job.settings.join_timeout:
            return self.exit(
                1,
                f"Node rank(s) {absent} did not join within {self._job.settings.join_timeout:g} s. "
                "Start them with the same command, or raise --join-timeout",
            )
        self._vigil.waiting_for(absent, now - record.entered_at)
        nodes = [status for status in roster.statuses() if status]
        if absent or len(nodes) < self._job.nnodes or now < record.not_before:
            return
        if any(node.order_seen != record.order.serial or node.workers.alive for node in nodes):
            return
        shared = all(node.shares_checkpoints for node in nodes)
        if shared or record.generation or roster.settled_for(now) > _TOKEN_SECONDS:
            self._launch(nodes, shared)

    def _announce_spare(self, node: int, host: str) -> None:
        message = f"The spare on {host} takes the place of node {node}"
        self._journal.event("node_replaced", message, node=node, host=host)
        self._listener.node_replaced(node)

    def _launch(self, nodes: list[NodeStatus], shared: bool) -> None:
        try:
            launched = self._launcher.launch(nodes, shared, self._now)
        except CannotLaunch as error:
            return self.exit(1, str(error))
        if launched:
            self._vigil.launching(nodes, shared)
            self._vigil.deadlines.restart(self._now)
            self._enter(Stage.STARTING)

    def _watch(self) -> None:
        record, workers = self._record, self._workers()
        self._vigil.learn_facts(workers)
        stops = [each.stopped if each else None for each in workers]
        if all(stops):
            # A trainer that has finished may still have its own things to write.
            if not (stops[0] and stops[0].finished) or not any(w and w.alive for w in workers):
                return self._begin_clearing()
        if any(each and each.failures for each in workers):
            return self._begin_clearing()
        if self._has_nothing_left_to_do(workers):
            return self._begin_clearing()
        nothing_to_save = not record.stepped and record.resume.source != "memory"
        if record.ending and nothing_to_save and record.facts and record.facts.resumes:
            if not any(each and each.facts for each in workers):
                return self._end_without_saving(record.ending)
        match self._vigil.look(workers, self._now):
            case "lost":
                self._begin_clearing()
            case "hang" if outcome.first_exit(workers):
                self._begin_clearing()
            case "hang":
                record.instruct(intent="diagnose")
                self._enter(Stage.DIAGNOSING)

    def _has_nothing_left_to_do(self, workers: list[Workers | None]) -> bool:
        record, secured = self._record, outcome.secured_state(workers)
        if any(each and each.diverged for each in workers):
            record.clear_at = record.clear_at or self._now + _DIVERGED_SECONDS
        elif secured and (self._job.trainer or not (secured.finished or secured.own_reason)):
            patience = min(_LEAVING_SECONDS, self._job.settings.phase_timeout or _LEAVING_SECONDS)
            record.clear_at = record.clear_at or self._now + patience
        elif self._vigil.deadlines.quiet(self._now) > _STRANDED_SECONDS:
            if outcome.first_exit(workers):
                return bool(outcome.awaited_exit(workers, self._listener.communicators()))
        return bool(record.clear_at and self._now >= record.clear_at)

    def _diagnose(self) -> None:
        workers = self._workers()
        answered = all(each and (each.diagnosis or not each.alive) for each in workers)
        if answered or self._now - self._record.entered_at > _DIAGNOSIS_SECONDS:
            self._vigil.name_hang(workers)
            self._begin_clearing()

    def _begin_clearing(self) -> None:
        self._record.instruct(intent="clear")
        self._enter(Stage.CLEARING)

    def _clear(self) -> None:
        record = self._record
        absent = self._roster.absent(self._now)
        for node, status in enumerate(self._roster.statuses()):
            if node not in absent:
                if not status or status.order_seen != record.order.serial or status.workers.alive:
                    if self._now - record.entered_at > self._job.settings.join_timeout:
                        self.exit(1, f"Node {node} has workers that cannot be killed. Reboot it")
                    return
        self._listener.generation_cleared()
        workers = self._workers()
        self._enter(Stage.GATHERING)
        layout = record.facts.layout if record.facts else self._job.layout
        if found := outcome.divergence(workers, layout):
            self._after_divergence(found)
        elif stopped := self._how_it_stopped(workers):
            if any(each and each.failures for each in workers):
                self._vigil.name_failure(workers, absent)
            self._after_stop(stopped)
        else:
            story, failure = self._vigil.name_failure(outcome.blame_early_exit(workers), absent)
            self._recover(recovery.after_failure(self._job, record, story, failure), failure)

    def _how_it_stopped(self, workers: list[Workers | None]) -> Stopped | None:
        """None if the generation has failed."""
        stops = [each.stopped for each in workers if each and each.stopped]
        whole = len(stops) == len(workers)
        stopped = max(stops, key=lambda each: each.problem) if whole else None
        stopped = (
            stopped or outcome.secured_state(workers) or outcome.saved_as_ordered(self._record)
        )
        if stopped and stopped.finished and not self._job.trainer:
            # A script may have been in the middle of its work after training, such as an export.
            return stopped if whole and not any(each and each.alive for each in workers) else None
        return stopped

    def _after_stop(self, stopped: Stopped) -> None:
        record, launch = self._record, self._record.order.launch
        assert launch
        record.step = stopped.step or record.step
        if stopped.state == "memory" or (stopped.state == "disk" and not launch.shared_checkpoints):
            record.resume = Resume(source="memory", step=record.step, generation=record.generation)
        elif stopped.state == "disk":
            record.resume, record.saved_step = Resume(), record.step
        record.instruct(keep_handover=record.resume.generation)
        self._recover(recovery.after_stop(self._job, record, stopped))

    def _after_divergence(self, found: Divergence) -> None:
        # An earlier one still stands if the job has not got past it.
        found.rolled_back = bool(self._record.divergence)
        decided = recovery.after_divergence(self._job, self._record, found)
        self._record.divergence = found.model_copy(update={"rolled_back": True})
        if decided.diverged:
            self._journal.event("loss_diverged", decided.reason, None, **found.model_dump())
        else:
            message = f"At step {found.step}, {found.reason}"
            self._journal.event("loss_not_finite", message, "warning", **found.model_dump())
        self._recover(decided)

    def _recover(self, decided: Recovery, failure: Failure | None = None) -> None:
        record, launch = self._record, self._record.order.launch
        assert launch
        if decided.exit_code is not None:
            return self.exit(decided.exit_code, decided.reason)
        if decided.runs_on_success:
            return self._enter(Stage.FINISHING)
        record.reason, record.not_before = decided.reason, self._now + decided.back_off_seconds
        if decided.counts_as_failure:
            record.strikes += 1
            record.first_failure = record.first_failure or decided.reason
        if decided.refusal:
            self._give_up_target(decided.refusal, decided.out_of_memory)
        if decided.reverts_plan:
            given_up, record.plan = record.plan, record.fallbacks.pop()
            self._listener.ran_out_of_memory(given_up, record.plan)
        if decided.checkpoint_damaged and failure:
            record.damaged = (launch.resume.step, failure.summary)
        if decided.checkpoint_unreadable and failure:
            self._folder.cannot_read(failure.summary, self._now)
        if decided.drops_memory:
            record.resume = Resume()
        if decided.swaps_drained_nodes:
            self._swap_drained_nodes()

    def _swap_drained_nodes(self) -> None:
        assert self._record.active
        for node in self._record.active.nodes:
            farewell = (0, f"Node {node} has been drained; a spare has taken its place")
            if host := self._roster.swap_in_spare(node, self._now, farewell):
                self._announce_spare(node, host)
            else:
                return self._give_up_target("The spare has gone")

    def _give_up_target(self, why: str, out_of_memory: bool = False) -> None:
        self._record.target = None
        self._listener.settle(why, out_of_memory)
