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
from failslow.bus.bus import Board
from failslow.bus.operator_keys import Desk
from failslow.console import Console
from failslow.control.checkpoint_folder import CheckpointFolder
from failslow.control.lifecycle import Lifecycle
from failslow.control.losses import LossWatch
from failslow.control.membership import Roster
from failslow.control.mitigation import Analyst
from failslow.control.on_success import SuccessCommand, record_the_end
from failslow.control.reconfiguration import Dispatcher
from failslow.control.reporter import Reporter
from failslow.control.requests import Request, Result
from failslow.control.state import ControllerStart, RecordKeeper, Stage
from failslow.control.status import Pace
from failslow.control.steps import FinishedStep, StepJoiner
from failslow.control.watchdog import Vigil
from failslow.measure.step import Communicator, Step
from failslow.plan.policy import Options
from failslow.protocol.orders import Memberships, NodeStatus, Notice, Report, StepSummary, Timings
from failslow.report.outputs import WIND_UP_SECONDS, Outputs
from failslow.runlog.event_log import Journal
from failslow.runlog.rank_history import RankHistory
from failslow.system import signals
from failslow.system.background import Background
from failslow.topology.layout import Plan

_RETRY_SECONDS = 0.05
_RESULT_PATIENCE_SECONDS = 2
_STALL_SECONDS = 2
_REPORT_SECONDS = 240
_MOST_UNWRITTEN_STEPS = 16
# Each turn looks at every node, so a large job's messages are let gather for a moment.
_GATHER_SECONDS_PER_NODE, _MOST_GATHER_SECONDS = 5e-5, 0.05
# A guess at a partial restart's share of a cold start, until one has been measured.
_RESTART_SHARE = 0.3


class Controller:
    def __init__(self, start: ControllerStart, client: redis.Redis, console: Console) -> None:
        self._job = job = start.job
        self._now = self._began = now = time.monotonic()
        self._keeper = RecordKeeper(start)
        self._record = record = self._keeper.record
        self._journal = journal = Journal(start.log_folder)
        self._history = RankHistory(start.log_folder)
        self._history_write: Future[None] | None = None
        self._roster = roster = Roster(job, start.agent, record.order.members, now)
        roster.dismissed.update(record.order.dismissed)
        self._joiner = StepJoiner(job.layout, job.nnodes, 0, record.plan, 0)
        self._vigil = Vigil(job, record, roster, journal, self.communicators, now)
        self._folder = CheckpointFolder(job, record, journal, Background("checkpoints"))
        self._losses = LossWatch(job, record, roster, journal)
        self._lifecycle = Lifecycle(job, record, roster, self._vigil, journal, self, self._folder)
        self._dispatcher = Dispatcher(job, record, roster, self._lifecycle, journal, self._answer)
        self._analyst = Analyst(
            job, record, journal, lambda request: self._dispatcher.submit(request, self._now)
        )
        self._pace = Pace()
        self._reporter = Reporter(
            job, record, roster, self._pace, self._analyst, console, str(start.log_folder)
        )
        self._board, self._desk = Board(client), Desk(client, self._dispatcher.refuse)
        self._success_command: SuccessCommand | None = None
        self._broken_parts: set[str] = set()
        self._last_error: dict[str, str] = {}
        self._connected = self._end_recorded = False
        self._outputs = Outputs(job, start.log_folder, self._guarded)
        self._outputs.open(start.run_name, self._host_of_slot)
        journal.event_listeners.append(self._outputs.add)
        journal.step_listeners.append(self._outputs.add)

    def run(self) -> None:
        while not self._is_over():
            try:
                self._turn()
            except redis.RedisError as error:
                if self._connected:
                    self._journal.event("redis_lost", f"Lost touch with Redis: {error}", None)
                self._connected = False
                time.sleep(_RETRY_SECONDS)
        self._folder.close(self._keeper.run_state())
        background = self._journal.background
        background.submit(self._history.close)
        self._journal.close()
        if background.flush(_STALL_SECONDS):
            background.submit(self._outputs.close)
            background.flush(_REPORT_SECONDS + WIND_UP_SECONDS)

    def communicators(self) -> Mapping[int, Communicator]:
        return self._joiner.topology.communicators

    def settle(self, refusal: str | None, out_of_memory: bool = False) -> None:
        self._dispatcher.settle(refusal, out_of_memory)

    def ran_out_of_memory(self, plan: Plan, fallback: Plan) -> None:
        self._analyst.ran_out_of_memory(plan, fallback)

    def node_replaced(self, node: int) -> None:
        self._dispatcher.end_drills_on(node)
        self._analyst.node_replaced()

    def generation_cleared(self) -> None:
        steps = self._joiner.flush()
        # A step that only some nodes finished is no reason to give up the state in memory.
        if self._record.resume.source != "memory":
            heard = (status.workers for status in self._roster.statuses() if status)
            current = (each for each in heard if each.generation == self._joiner.generation)
            bad = min((said.step for each in current for said in each.diverged), default=math.inf)
            for step in steps:
                if step.measured.step < bad:
                    self._take_step(step)

    def _turn(self) -> None:
        record, reports, requests = self._record, list[Report](), list[Request]()
        if self._connected:
            reports, requests = self._board.receive()
        else:
            self._board.forget()
            self._desk.forget()
            self._desk.restore(self._from_keys(), record.plan)
        now = time.monotonic()
        if not self._connected or now - self._now > _STALL_SECONDS:
            self._roster.excuse_silence(now)
            self._vigil.deadlines.restart(now)
        self._now, self._connected = now, True
        self._follow_generation()
        for report in reports:
            self._hear(report)
        for request in requests:
            self._dispatcher.submit(request, now)
        if record.stage not in (Stage.FINISHING, Stage.ENDED):
            for request in self._desk.take(self._job.layout.pp):
                self._dispatcher.submit(request, now)
        self._lifecycle.tick(now)
        self._dispatcher.tick(now)
        self._finish()
        self._folder.tend(self._keeper.run_state(), now)
        self._journal.watch_disk()
        self._keeper.save()
        self._publish()
        if record.stage == Stage.RUNNING:
            time.sleep(min(_MOST_GATHER_SECONDS, _GATHER_SECONDS_PER_NODE * self._job.nnodes))

    def _publish(self) -> None:
        status = self._reporter.status(self._now)
        self._board.publish(self._record.order, self._reporter.values(status) | self._last_error)
        # Last, so that whoever sees `None` again also sees the outcome.
        self._desk.write_back(self._record.plan, self._from_keys())
        self._reporter.show(status, self._now)
        self._outputs.show(status, self._pace.latest.measured if self._pace.latest else None)

    def _host_of_slot(self, slot: int) -> str:
        status = self._roster.status(slot // self._job.nproc_per_node)
        return status.host if status else ""

    def _from_keys(self) -> list[Request]:
        waiting = (*filter(None, [self._record.active]), *self._record.queue)
        return [request for request in waiting if request.source == "keys"]

    def _follow_generation(self) -> None:
        record = self._record
        if self._joiner.generation != record.generation and record.order.launch:
            layout, plan = self._job.layout, record.order.launch.plan
            if record.stepped and record.facts:
                # After a controller's crash: a script has long since said what it really runs.
                layout, plan = record.facts.layout, record.plan
            self._joiner = StepJoiner(
                layout, self._job.nnodes, record.generation, plan, record.step
            )
        self._joiner.note(record.order.directives)

    def _hear(self, report: Report) -> None:
        match report:
            case StepSummary():
                for step in self._joiner.add(report):
                    self._take_step(step)
            case NodeStatus():
                self._roster.hear(report, self._now)
                workers = report.workers
                if workers.facts and workers.generation == self._joiner.generation:
                    if not self._record.stepped:
                        self._joiner.learn(workers.facts)
                        self._vigil.learn_facts([workers])
                if report.node is not None and workers.generation == self._joiner.generation:
                    for step in self._joiner.heard(report.node, self._now):
                        self._take_step(step)
            case Memberships():
                self._joiner.add_memberships(report)
            case Timings():
                self._guarded("Detection", lambda: self._analyst.add_timings(report))
            case Notice(event="checkpoint_saved" | "checkpoint_failed" | "storage_failed"):
                self._folder.hear(report, self._now)
            case Notice(event="stop_declined"):
                self._lifecycle.stop_declined(report.message)
            case Notice(event="loss_diverged"):
                self._losses.hear(report)
            case Notice():
                level = "warning" if report.warning else "info"
                self._journal.event(report.event, report.message, level, **report.fields)

    def _take_step(self, step: FinishedStep) -> None:
        self._pace.add(step)
        self._vigil.deadlines.step_seconds = (self._pace.step_ms or step.measured.time_ms) / 1000
        if not self._record.startup_ms:
            self._record.startup_ms = (self._now - self._began) * 1000
        self._journal.step(step)
        self._lifecycle.step_finished(step.measured)
        self._losses.observe(step)
        self._guarded("The per-rank history", lambda: self._keep_history(step.measured))
        if step.whole:
            self._guarded(
                "Detection", lambda: self._analyst.observe(step.measured, self._options())
            )

    def _keep_history(self, step: Step) -> None:
        if self._history_write and self._history_write.done():
            self._history_write.result()
        if self._journal.background.backlog < _MOST_UNWRITTEN_STEPS:
            self._history_write = self._journal.background.submit(lambda: self._history.add(step))

    def _options(self) -> Options:
        record, facts, launch = self._record, self._record.facts, self._record.order.launch
        refused = set(facts.refusals) if facts else {"restart", "rebalance"}
        can_restart = "restart" not in refused
        can_save = (
            can_restart and "save" not in refused and bool(launch and launch.shared_checkpoints)
        )
        return Options(
            can_rebalance="rebalance" not in refused,
            can_repartition=can_restart and "repartition" not in refused,
            can_reassign=can_restart and "reassign" not in refused,
            spare_ready=can_save and bool(self._roster.spares(self._now)),
            allow_requeue=can_save and self._job.settings.allow_requeue,
            remaining_steps=facts.total_steps - record.step
            if facts and facts.total_steps
            else None,
            startup_ms=record.startup_ms,
            restart_ms=record.startup_ms * _RESTART_SHARE,
        )

    def _guarded(self, part: str, work: Callable[[], None]) -> None:
        """A fault in watching the job turns that part off, and training goes on."""
        if part not in self._broken_parts:
            try:
                work()
            except Exception as error:
                self._broken_parts.add(part)
                self._journal.event("telemetry_off", f"{part} is off: {error!r}", "warning")

    def _answer(self, request: Request, refusal: str | None, out_of_memory: bool) -> None:
        if refusal:
            self._last_error = {keys.LAST_ERROR: refusal}
        if request.source == "keys":
            self._desk.request_over(request)
        elif request.source == "command":
            over = self._record.stage == Stage.ENDED
            message = refusal or (self._record.order.exit_reason if over else "")
            self._board.answer(
                request.id, Result(state="refused" if refusal else "done", message=message)
            )
        self._analyst.request_over(request, refusal, out_of_memory, self._pace.pause_ms)

    def _finish(self) -> None:
        record = self._record
        if record.stage == Stage.FINISHING:
            command = self._success_command or SuccessCommand(self._job, self._journal)
            self._success_command = command
            if status := self._roster.signalled():
                command.cancel()
                self._lifecycle.exit(128 + status.signal, "Stopped by a signal during --on-success")
            elif outcome := command.outcome():
                self._lifecycle.exit(*outcome)
        if record.stage == Stage.ENDED and not self._end_recorded:
            self._end_recorded = True
            self.generation_cleared()
            if record.order.exit_code == 0 and record.divergence:
                if record.saved_step >= record.divergence.step:
                    self._losses.forget_divergence()
            self._dispatcher.close()
            record_the_end(record, self._journal)

    def _is_over(self) -> bool:
        if not self._end_recorded:
            return False
        waited = time.monotonic() - self._record.entered_at
        if waited > self._job.settings.node_timeout:
            return True
        with contextlib.suppress(redis.RedisError, OSError):
            if waited < _RESULT_PATIENCE_SECONDS and self._board.unread_results():
                return False
        return self._roster.everyone_left(self._now)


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
