"""The controller's state machine: generations start, stop, fail and follow each other.

It is told the time and reads the nodes' statuses; all that it decides ends up in the order.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Protocol

from failslow.config.job import Job
from failslow.control import transitions
from failslow.control.announcements import Announcer, what_a_stop_does
from failslow.control.changes.reconfiguration import Reconfigurer
from failslow.control.nodes import outcome
from failslow.control.nodes.membership import NodeMembership
from failslow.control.nodes.watchdog import Watchdog
from failslow.control.recovery import inheritance
from failslow.control.recovery.checkpoint_folder import CheckpointFolder
from failslow.control.recovery.good_state import SnapshotWatch
from failslow.control.recovery.launcher import CannotLaunch, Launcher
from failslow.control.recovery.recoverer import Recoverer, RecoveryListener
from failslow.control.state import ControllerState, Ending
from failslow.control.transitions import JobState
from failslow.measure.step import Communicator, Step
from failslow.protocol import events
from failslow.protocol.capabilities import TrainerInfo
from failslow.protocol.orders import Resume, Stop
from failslow.protocol.reports import NodeStatus, Workers
from failslow.runlog.event_log import EventLog

_DIAGNOSIS_SECONDS = 10
# A network file system may take a moment to show the token to other nodes.
_TOKEN_SECONDS = 2.5
# For workers to flush their trackers once the state is safe, and for all to report a bad step.
_LEAVING_SECONDS, _DIVERGED_SECONDS = 60, 1
# A call that an exited rank never made is given this long to turn out harmless.
_STRANDED_SECONDS = 10


class Listener(RecoveryListener, Protocol):
    def generation_cleared(self) -> None:
        """Its workers are gone, and no more of its steps will be reported."""

    def communicators(self) -> Mapping[int, Communicator]:
        """The current generation's."""


class Lifecycle:
    def __init__(
        self,
        job: Job,
        state: ControllerState,
        membership: NodeMembership,
        watchdog: Watchdog,
        event_log: EventLog,
        listener: Listener,
        folder: CheckpointFolder,
        reconfigurer: Reconfigurer,
    ) -> None:
        self._job, self._state, self._membership, self._watchdog = job, state, membership, watchdog
        self._event_log, self._listener = event_log, listener
        self._reconfigurer = reconfigurer
        self._announcer = Announcer(job, state, membership, event_log)
        self._launcher = Launcher(job, state, folder, reconfigurer)
        self._snapshots = SnapshotWatch(job, state, membership, event_log)
        self._recoverer = Recoverer(
            job, state, membership, event_log, listener, folder, reconfigurer, self._announcer
        )
        self._now = 0.0

    def tick(self, now: float) -> None:
        """Go as far as the nodes' latest statuses allow."""
        self._now, state = now, self._state
        handlers: dict[JobState, Callable[[], None]] = {
            JobState.GATHERING: self._gather,
            JobState.STARTING: self._watch,
            JobState.RUNNING: self._watch,
            JobState.STOPPING: self._watch,
            JobState.DIAGNOSING: self._diagnose,
            JobState.CLEARING: self._clear,
        }
        while (job_state := state.job_state) in handlers:
            self._muster()
            if state.job_state == job_state:
                handlers[job_state]()
            if state.job_state == job_state:
                break

    def step_finished(self, step: Step) -> None:
        state = self._state
        state.step = step.step
        if step.step > state.furthest_step:
            state.furthest_step, state.failures_in_a_row, state.first_failure = step.step, 0, ""
        first = not state.stepped
        if first:
            state.stepped, state.resume, state.unreadable_since = True, Resume(), None
            state.tried_final_save, state.started_after = False, step.step - 1
            if state.job_state == JobState.STARTING:
                self._enter(JobState.RUNNING)
        if moved := step.generation > state.announced_generation:
            self._announcer.live_move(step)
            state.moved_generation = step.generation
        self._reconfigurer.step_finished(step, first or moved)

    def learn_trainer(self, info: TrainerInfo | None) -> None:
        """Take what the current generation's workers have said about themselves, if anything."""
        state, launch = self._state, self._state.order.launch
        assert launch
        if info and info != state.trainer_info:
            state.trainer_info = info
            if not state.stepped:
                state.step = info.step
                # The script's flags may have chosen an older checkpoint.
                if launch.resume.source == "disk":
                    state.saved_step = min(state.saved_step, info.step)
            if state.target is None and not state.stepped:
                state.plan = replace(info.plan, placement=launch.plan.placement)
            state.instruct(launch=launch.model_copy(update={"topology": info.topology}))
            self._event_log.amend({"layout": info.topology.as_layout()})
            if state.target and not state.stepped and state.target.layers != info.plan.layers:
                self._reconfigurer.abort("The workers could not move what they had loaded")
                state.plan = replace(state.plan, layers=info.plan.layers)
            self._reconfigurer.drop_ignored_shift(info)
        self._announcer.generation(is_set_up=bool(info))

    def restart(self, stop: Stop) -> None:
        """Stop the workers in order, so that the next generation can take the target."""
        self._state.instruct(stop=max(stop, self._state.order.stop))
        self._enter(JobState.STOPPING)

    def end(self, ending: Ending) -> None:
        """Save and exit. A signal's deadline overrides an ending that has none."""
        state = self._state
        if state.ending and (state.ending.signal or not ending.signal):
            return
        state.ending = ending
        message = f"{ending.reason}: {what_a_stop_does(self._job, state)}"
        self._event_log.write(events.StopRequested(message, reason=ending.reason))
        state.instruct(stop=Stop.SAVE, stop_signal=ending.signal)
        if state.job_state == JobState.RUNNING:
            self._enter(JobState.STOPPING)

    def stop_declined(self, problem: str) -> None:
        """The workers could put their state nowhere, and so train on."""
        state, ending = self._state, self._state.ending
        # Workers that were told to stop as they started may have made a step first.
        working = state.job_state in (JobState.STARTING, JobState.RUNNING, JobState.STOPPING)
        if state.order.stop == Stop.NO or not working:
            return
        if not (ending and ending.problem):
            self._event_log.write(events.StopDeclined(problem, step=state.step))
        if ending and ending.signal:
            # They go on trying for as long as the grace lasts.
            state.ending = ending.model_copy(update={"problem": problem})
            return
        self._take_ending_back()
        self._enter(JobState.RUNNING if state.stepped else JobState.STARTING)
        if state.moving:  # The workers will come to it yet.
            return self._reconfigurer.refuse_stops(problem)
        self._reconfigurer.abort(problem)

    def _take_ending_back(self) -> None:
        self._state.ending = None
        self._state.instruct(stop=Stop.NO, stop_signal=0, store=None)

    def exit(self, code: int, reason: str) -> None:
        store, words = self._snapshots.to_store(self._now)
        # A refused command would not go on from it.
        reason = reason.removesuffix(".") + words if store and code != 2 else reason
        self._membership.dismiss_outsiders(code, reason)
        dismissed = dict(self._membership.dismissed)
        self._state.instruct(
            intent="exit", exit_code=code, exit_reason=reason, dismissed=dismissed, store=store
        )
        self._enter(JobState.ENDED)

    def _enter(self, job_state: JobState) -> None:
        state = self._state
        state.job_state = transitions.checked(transitions.JOB, state.job_state, job_state)
        state.entered_at = self._now

    def _muster(self) -> None:
        state, membership = self._state, self._membership
        for node in membership.applicants() if state.inheritance.new_run else ():
            if inheritance.continues(self._job, state.order.run, state.inheritance, node):
                state.inheritance.new_run = False
                state.instruct(run=node.run)
        membership.admit(self._now, state.job_state == JobState.GATHERING, state.order.run.id)
        conflicts, membership.conflicts = membership.conflicts, []
        for why in (*conflicts, *membership.foreigners):
            self._event_log.write(events.NodeRefused(why, reason=why))
        membership.foreigners.clear()
        while membership.warnings:
            self._event_log.write(events.ArgumentsDiffer(membership.warnings.pop(0)))
        state.instruct(members=tuple(membership.members), dismissed=dict(membership.dismissed))
        if status := membership.signalled():
            number, deadline = status.signal, self._now + self._job.settings.grace
            reason = f"Stopped by signal {number} on {status.host}"
            self.end(Ending(code=128 + number, reason=reason, signal=number, deadline=deadline))
        ending = state.ending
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
        return bool(self._state.generation) or self._membership.has_veterans()

    def _end_without_saving(self, ending: Ending) -> None:
        """No workers hold any state that could be saved."""
        store, _ = self._snapshots.to_store(self._now)
        if store and self._state.can_refuse_ending:
            if (problem := self._snapshots.store_first(store, self._now)) is None:
                return
            if problem:
                step = store.snapshot.step
                problem = f"Step {step} could not be saved: {problem}"
                self._event_log.write(events.StopDeclined(problem, step=step))
                self._take_ending_back()
                return self._reconfigurer.abort(problem)
        saved = store.snapshot.step if store else self._state.saved_step
        made = max(self._state.step, self._state.furthest_step)
        if made <= saved or not self._state.capabilities.uses_folder:
            return self.exit(ending.code, f"{ending.reason}, with nothing new to save")
        lost = f"steps {saved + 1} to {made} were lost in a failure before it"
        self.exit(ending.code if ending.signal else 1, f"{ending.reason}; {lost}")

    def _workers(self) -> list[Workers | None]:
        """By node; None where the current generation has not been heard of."""
        return [
            status.workers
            if status and status.workers.generation == self._state.generation
            else None
            for status in self._membership.statuses()
        ]

    def _gather(self) -> None:
        state, membership, now = self._state, self._membership, self._now
        absent = membership.absent(now)
        self._snapshots.look(now)
        if state.ending and (absent or state.resume.source != "memory"):
            return self._end_without_saving(state.ending)
        for node in absent if self._under_way() else ():
            farewell = (1, f"Node {node} was replaced by a spare while it was cut off")
            if host := membership.swap_in_spare(node, now, farewell, not state.snapshot):
                self._recoverer.announce_spare(node, host)
                return self._muster()
        if absent and now - state.entered_at > self._job.settings.join_timeout:
            return self.exit(
                1,
                f"Node rank(s) {absent} did not join within {self._job.settings.join_timeout:g} s. "
                "Start them with the same command, or raise --join-timeout",
            )
        self._announcer.waiting_for(absent, now - state.entered_at)
        nodes = [status for status in membership.statuses() if status]
        if absent or len(nodes) < self._job.nnodes or now < state.not_before:
            return
        if any(node.order_seen != state.order.serial or node.workers.alive for node in nodes):
            return
        shared = all(node.shares_checkpoints for node in nodes)
        if shared or state.generation or membership.settled_for(now) > _TOKEN_SECONDS:
            self._launch(nodes, shared)

    def _launch(self, nodes: list[NodeStatus], shared: bool) -> None:
        if not self._state.generation and (why := self._snapshots.take_over(nodes, self._now)):
            return self.exit(2, why)
        try:
            launched = self._launcher.launch(nodes, shared, self._now)
        except CannotLaunch as error:
            return self.exit(1, str(error))
        if launched:
            self._announcer.launching(nodes, shared)
            self._watchdog.deadlines.restart(self._now)
            self._enter(JobState.STARTING)

    def _watch(self) -> None:
        state, workers = self._state, self._workers()
        self.learn_trainer(next((w.trainer_info for w in workers if w and w.trainer_info), None))
        self._snapshots.glance(self._now)
        if state.moving and (why := outcome.move_failure(workers, state)):
            self._reconfigurer.abort(f"The old split stays: {why}")
        stops = [each.stopped if each else None for each in workers]
        if all(stops):
            # A trainer that has finished may still have its own things to write.
            if not (stops[0] and stops[0].finished) or not any(w and w.alive for w in workers):
                return self._begin_clearing()
        if any(each and each.failures for each in workers):
            return self._begin_clearing()
        if self._has_nothing_left_to_do(workers):
            return self._begin_clearing()
        nothing_to_save = not state.stepped and state.resume.source != "memory"
        if state.ending and nothing_to_save and state.trainer_info and state.capabilities.resumes:
            if not any(each and each.trainer_info for each in workers):
                return self._end_without_saving(state.ending)
        match self._watchdog.look(workers, self._now):
            case "lost":
                self._begin_clearing()
            case "hang" if outcome.first_exit(workers):
                self._begin_clearing()
            case "hang":
                state.instruct(intent="diagnose")
                self._enter(JobState.DIAGNOSING)

    def _has_nothing_left_to_do(self, workers: list[Workers | None]) -> bool:
        state = self._state
        # A live move hands its state over too, but then trains on.
        leaving = (state.order.stop and not state.moving) or any(w and w.secured for w in workers)
        secured = outcome.secured_state(workers) if leaving else None
        works_on = not state.capabilities.exits_after_training
        if any(each and each.diverged for each in workers):
            state.clear_at = state.clear_at or self._now + _DIVERGED_SECONDS
        elif secured and not (works_on and (secured.finished or secured.own_reason)):
            patience = min(_LEAVING_SECONDS, self._job.settings.phase_timeout or _LEAVING_SECONDS)
            state.clear_at = state.clear_at or self._now + patience
        else:
            state.clear_at = None
            stranded = self._watchdog.deadlines.quiet(self._now) > _STRANDED_SECONDS
            if stranded and outcome.first_exit(workers):
                return bool(outcome.awaited_exit(workers, self._listener.communicators()))
        return bool(state.clear_at and self._now >= state.clear_at)

    def _diagnose(self) -> None:
        workers = self._workers()
        answered = all(each and (each.diagnosis or not each.alive) for each in workers)
        if answered or self._now - self._state.entered_at > _DIAGNOSIS_SECONDS:
            self._watchdog.name_hang(workers)
            self._begin_clearing()

    def _begin_clearing(self) -> None:
        self._state.instruct(intent="clear")
        self._enter(JobState.CLEARING)

    def _clear(self) -> None:
        state = self._state
        absent = self._membership.absent(self._now)
        for node, status in enumerate(self._membership.statuses()):
            if node not in absent:
                if not status or status.order_seen != state.order.serial or status.workers.alive:
                    if self._now - state.entered_at > self._job.settings.join_timeout:
                        self.exit(1, f"Node {node} has workers that cannot be killed. Reboot it")
                    return
        self._listener.generation_cleared()
        workers = self._workers()
        self._enter(JobState.GATHERING)
        self._reconfigurer.transfer()
        self._snapshots.look(self._now)
        decided, failure = self._recoverer.decide(workers, absent)
        self._snapshots.judge(decided)
        if decided.exit_code and decided.saves_first:
            self._recoverer.save_before_exit(decided.exit_code, decided.reason)
        elif decided.exit_code is not None:
            self.exit(decided.exit_code, decided.reason)
        elif decided.runs_on_success:
            self._enter(JobState.FINISHING)
        else:
            self._recoverer.prepare_restart(decided, failure, self._now)
