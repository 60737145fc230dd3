"""The controller's process: it joins the parts up, and runs them against Redis and the clock."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

import redis

from failslow.bus import keys
from failslow.bus.access import PASSWORD_VARIABLE, connect
from failslow.bus.bus import Bus
from failslow.bus.operator_keys import OperatorKeys
from failslow.console import Console
from failslow.control.checkpoint_folder import CheckpointFolder
from failslow.control.lifecycle import Lifecycle
from failslow.control.losses import LossWatch
from failslow.control.membership import NodeMembership
from failslow.control.mitigation import Mitigation
from failslow.control.on_success import SuccessCommand, record_the_end
from failslow.control.pace import Pace
from failslow.control.reconfiguration import Dispatcher
from failslow.control.reporter import Reporter
from failslow.control.state import ControllerStart, JobState, StateKeeper
from failslow.control.steps import StepJoiner
from failslow.control.watchdog import Watchdog
from failslow.measure.step import Communicator, FinishedStep, Step
from failslow.plan.policy import AllowedActions
from failslow.protocol.reports import Memberships, NodeStatus, Notice, Report, StepSummary, Timings
from failslow.protocol.requests import Request, Result
from failslow.report.outputs import WIND_UP_SECONDS, Outputs
from failslow.runlog.event_log import EventLog
from failslow.runlog.rank_history import RankHistory
from failslow.system import signals
from failslow.system.background import Background
from failslow.topology.split import Plan

_RETRY_SECONDS = 0.05
_RESULT_PATIENCE_SECONDS = 2
_STALL_SECONDS = 2
_REPORT_SECONDS = 240
_MAX_UNWRITTEN_STEPS = 16
# Each turn looks at every node, so a large job's messages are let gather for a moment.
_GATHER_SECONDS_PER_NODE, _MAX_GATHER_SECONDS = 5e-5, 0.05
# A guess at a partial restart's share of a cold start, until one has been measured.
_RESTART_SHARE = 0.3


class Controller:
    def __init__(self, start: ControllerStart, client: redis.Redis, console: Console) -> None:
        self._job = job = start.job
        self._now = self._began = now = time.monotonic()
        self._keeper = StateKeeper(start)
        self._state = state = self._keeper.state
        self._event_log = event_log = EventLog(start.log_folder)
        self._history = RankHistory(start.log_folder)
        self._history_write: Future[None] | None = None
        self._membership = membership = NodeMembership(job, start.agent, state.order.members, now)
        membership.dismissed.update(state.order.dismissed)
        self._joiner = StepJoiner(job.topology, job.nnodes, 0, state.plan, 0)
        self._watchdog = Watchdog(job, state, membership, event_log, self.communicators, now)
        self._folder = CheckpointFolder(job, state, event_log, Background("checkpoints"))
        self._losses = LossWatch(job, state, membership, event_log)
        self._lifecycle = Lifecycle(
            job, state, membership, self._watchdog, event_log, self, self._folder
        )
        self._dispatcher = Dispatcher(
            job, state, membership, self._lifecycle, event_log, self._answer
        )
        self._mitigation = Mitigation(
            job, state, event_log, lambda request: self._dispatcher.submit(request, self._now)
        )
        self._pace = Pace()
        self._reporter = Reporter(
            job, state, membership, self._pace, self._mitigation, console, str(start.log_folder)
        )
        self._bus, self._operator_keys = Bus(client), OperatorKeys(client, self._dispatcher.refuse)
        self._success_command: SuccessCommand | None = None
        self._broken_parts: set[str] = set()
        self._last_error: dict[str, str] = {}
        self._connected = self._end_recorded = False
        self._outputs = Outputs(job, start.log_folder, self._guarded)
        self._outputs.open(start.run_name, self._host_of_slot)
        event_log.event_listeners.append(self._outputs.add)
        event_log.step_listeners.append(self._outputs.add)

    def run(self) -> None:
        while not self._is_over():
            try:
                self._turn()
            except redis.RedisError as error:
                if self._connected:
                    self._event_log.event("redis_lost", f"Lost touch with Redis: {error}", None)
                self._connected = False
                time.sleep(_RETRY_SECONDS)
        self._folder.close(self._keeper.run_state())
        background = self._event_log.background
        background.submit(self._history.close)
        self._event_log.close()
        if background.flush(_STALL_SECONDS):
            background.submit(self._outputs.close)
            background.flush(_REPORT_SECONDS + WIND_UP_SECONDS)

    def communicators(self) -> Mapping[int, Communicator]:
        return self._joiner.table.communicators

    def settle(self, refusal: str | None, out_of_memory: bool = False) -> None:
        self._dispatcher.settle(refusal, out_of_memory)

    def ran_out_of_memory(self, plan: Plan, fallback: Plan) -> None:
        self._mitigation.ran_out_of_memory(plan, fallback)

    def node_replaced(self, node: int) -> None:
        self._dispatcher.end_drills_on(node)
        self._mitigation.node_replaced()

    def generation_cleared(self) -> None:
        steps = self._joiner.flush()
        # A step that only some nodes finished is no reason to give up the state in memory.
        if self._state.resume.source != "memory":
            heard = (status.workers for status in self._membership.statuses() if status)
            current = (each for each in heard if each.generation == self._joiner.generation)
            bad = min((said.step for each in current for said in each.diverged), default=math.inf)
            for step in steps:
                if step.measured.step < bad:
                    self._take_step(step)

    def _turn(self) -> None:
        state, reports, requests = self._state, list[Report](), list[Request]()
        if self._connected:
            reports, requests = self._bus.receive()
        else:
            self._bus.forget()
            self._operator_keys.forget()
            self._operator_keys.restore(self._from_keys(), state.plan)
        now = time.monotonic()
        if not self._connected or now - self._now > _STALL_SECONDS:
            self._membership.excuse_silence(now)
            self._watchdog.deadlines.restart(now)
        self._now, self._connected = now, True
        self._follow_generation()
        for report in reports:
            self._hear(report)
        for request in requests:
            self._dispatcher.submit(request, now)
        if state.job_state not in (JobState.FINISHING, JobState.ENDED):
            for request in self._operator_keys.take(self._job.topology.pp):
                self._dispatcher.submit(request, now)
        self._lifecycle.tick(now)
        self._dispatcher.tick(now)
        self._finish()
        self._folder.tend(self._keeper.run_state(), now)
        self._event_log.watch_disk()
        self._keeper.save()
        self._publish()
        if state.job_state == JobState.RUNNING:
            time.sleep(min(_MAX_GATHER_SECONDS, _GATHER_SECONDS_PER_NODE * self._job.nnodes))

    def _publish(self) -> None:
        status = self._reporter.status(self._now)
        self._bus.publish(self._state.order, self._reporter.values(status) | self._last_error)
        # Last, so that whoever sees `None` again also sees the outcome.
        self._operator_keys.write_back(self._state.plan, self._from_keys())
        self._reporter.show(status, self._now)
        self._outputs.show(status, self._pace.latest.measured if self._pace.latest else None)

    def _host_of_slot(self, slot: int) -> str:
        status = self._membership.status(slot // self._job.nproc_per_node)
        return status.host if status else ""

    def _from_keys(self) -> list[Request]:
        waiting = (*filter(None, [self._state.active]), *self._state.queue)
        return [request for request in waiting if request.source == "keys"]

    def _follow_generation(self) -> None:
        state = self._state
        if self._joiner.generation != state.generation and state.order.launch:
            topology, plan = self._job.topology, state.order.launch.plan
            if state.stepped and state.trainer_info:
                # After a controller's crash: a script has long since said what it really runs.
                topology, plan = state.trainer_info.topology, state.plan
            self._joiner = StepJoiner(
                topology, self._job.nnodes, state.generation, plan, state.step
            )
        self._joiner.note(state.order.directives)

    def _hear(self, report: Report) -> None:
        match report:
            case StepSummary():
                for step in self._joiner.add(report):
                    self._take_step(step)
            case NodeStatus():
                self._membership.hear(report, self._now)
                workers = report.workers
                if workers.trainer_info and workers.generation == self._joiner.generation:
                    if not self._state.stepped:
                        self._joiner.learn(workers.trainer_info)
                        self._watchdog.learn_trainer([workers])
                if report.node is not None and workers.generation == self._joiner.generation:
                    for step in self._joiner.heard(report.node, self._now):
                        self._take_step(step)
            case Memberships():
                self._joiner.add_memberships(report)
            case Timings():
                self._guarded("Detection", lambda: self._mitigation.add_timings(report))
            case Notice(event="checkpoint_saved" | "checkpoint_failed" | "storage_failed"):
                self._folder.hear(report, self._now)
            case Notice(event="stop_declined"):
                self._lifecycle.stop_declined(report.message)
            case Notice(event="loss_diverged"):
                self._losses.hear(report)
            case Notice():
                level = "warning" if report.warning else "info"
                self._event_log.event(report.event, report.message, level, **report.fields)

    def _take_step(self, step: FinishedStep) -> None:
        self._pace.add(step)
        self._watchdog.deadlines.step_seconds = (self._pace.step_ms or step.measured.time_ms) / 1000
        if not self._state.startup_ms:
            self._state.startup_ms = (self._now - self._began) * 1000
        self._event_log.step(step)
        self._lifecycle.step_finished(step.measured)
        self._losses.observe(step)
        self._guarded("The per-rank history", lambda: self._keep_history(step.measured))
        if step.whole:
            self._guarded(
                "Detection", lambda: self._mitigation.observe(step.measured, self._allowed())
            )

    def _keep_history(self, step: Step) -> None:
        if self._history_write and self._history_write.done():
            self._history_write.result()
        if self._event_log.background.backlog < _MAX_UNWRITTEN_STEPS:
            self._history_write = self._event_log.background.submit(lambda: self._history.add(step))

    def _allowed(self) -> AllowedActions:
        state, trainer_info, launch = (
            self._state,
            self._state.trainer_info,
            self._state.order.launch,
        )
        refused = set(trainer_info.refusals) if trainer_info else {"restart", "rebalance"}
        can_restart = "restart" not in refused
        can_save = (
            can_restart and "save" not in refused and bool(launch and launch.shared_checkpoints)
        )
        return AllowedActions(
            can_rebalance="rebalance" not in refused,
            can_repartition=can_restart and "repartition" not in refused,
            can_reassign=can_restart and "reassign" not in refused,
            spare_ready=can_save and bool(self._membership.spares(self._now)),
            allow_requeue=can_save and self._job.settings.allow_requeue,
            remaining_steps=trainer_info.total_steps - state.step
            if trainer_info and trainer_info.total_steps
            else None,
            startup_ms=state.startup_ms,
            restart_ms=state.startup_ms * _RESTART_SHARE,
        )

    def _guarded(self, part: str, work: Callable[[], None]) -> None:
        """A fault in watching the job turns that part off, and training goes on."""
        if part not in self._broken_parts:
            try:
                work()
            except Exception as error:
                self._broken_parts.add(part)
                self._event_log.event("telemetry_off", f"{part} is off: {error!r}", "warning")

    def _answer(self, request: Request, refusal: str | None, out_of_memory: bool) -> None:
        if refusal:
            self._last_error = {keys.LAST_ERROR: refusal}
        if request.source == "keys":
            self._operator_keys.request_over(request)
        elif request.source == "command":
            over = self._state.job_state == JobState.ENDED
            message = refusal or (self._state.order.exit_reason if over else "")
            self._bus.answer(
                request.id, Result(state="refused" if refusal else "done", message=message)
            )
        self._mitigation.request_over(request, refusal, out_of_memory, self._pace.pause_ms)

    def _finish(self) -> None:
        state = self._state
        if state.job_state == JobState.FINISHING:
            command = self._success_command or SuccessCommand(self._job, self._event_log)
            self._success_command = command
            if status := self._membership.signalled():
                command.cancel()
                self._lifecycle.exit(128 + status.signal, "Stopped by a signal during --on-success")
            elif outcome := command.outcome():
                self._lifecycle.exit(*outcome)
        if state.job_state == JobState.ENDED and not self._end_recorded:
            self._end_recorded = True
            self.generation_cleared()
            if state.order.exit_code == 0 and state.divergence:
                if state.saved_step >= state.divergence.step:
                    self._losses.forget_divergence()
            self._dispatcher.close()
            record_the_end(state, self._event_log)

    def _is_over(self) -> bool:
        if not self._end_recorded:
            return False
        waited = time.monotonic() - self._state.entered_at
        if waited > self._job.settings.node_timeout:
            return True
        with contextlib.suppress(redis.RedisError, OSError):
            if waited < _RESULT_PATIENCE_SECONDS and self._bus.unread_results():
                return False
        return self._membership.everyone_left(self._now)


def main() -> None:
    signals.outlive(signals.STOP_SIGNALS)
    start = ControllerStart.model_validate_json(Path(sys.argv[1]).read_bytes())
    client = connect(start.redis_host, start.redis_port, os.environ.get(PASSWORD_VARIABLE) or None)
    console = Console()
    try:
        Controller(start, client, console).run()
    finally:
        console.close()
    os._exit(0)


if __name__ == "__main__":
    main()
