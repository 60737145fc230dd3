"""Show how the job stands: in Redis for operators, and on node 0's console."""

import math

import structlog

from failslow.bus import keys
from failslow.bus.bus import workers_json
from failslow.config.job import Job
from failslow.console import Console
from failslow.control.membership import Roster
from failslow.control.mitigation import Analyst
from failslow.control.state import Record, Stage
from failslow.control.status import Pace, Status, Worker, progress_line
from failslow.control.steps import MAX_COUNT

log = structlog.get_logger()

_PLAIN_LINE_SECONDS = 5
_BAR_WIDTH = 16
_MAX_SECONDS_LEFT = 100 * 365 * 86_400


class Reporter:
    def __init__(
        self,
        job: Job,
        record: Record,
        roster: Roster,
        pace: Pace,
        analyst: Analyst,
        console: Console,
        log_folder: str,
    ) -> None:
        self._job, self._record, self._roster = job, record, roster
        self._pace, self._analyst, self._console = pace, analyst, console
        self._log_folder = log_folder
        self._workers: tuple[object, str] = (None, "")
        self._shown = ""
        self._printed = (0, 0.0)

    def status(self, now: float) -> Status:
        record, facts, latest = self._record, self._record.facts, self._pace.latest
        step_ms, total = self._pace.step_ms, facts.total_steps if facts else None
        tokens, loss = (latest.tokens, latest.loss) if latest else (None, None)
        # A script may give any number as its first or its last step.
        step = min(max(record.step, 0), MAX_COUNT)
        total = total if total and 0 < total < MAX_COUNT else None
        seconds_left = max(0, total - step) * step_ms / 1000 if total and step_ms else math.inf
        # A script may run without making any step that failslow can see.
        unseen = self._job.kind == "script" and record.stage == Stage.STARTING and not facts
        return Status(
            state=Stage.RUNNING if unseen else record.stage,
            generation=record.generation,
            step=step,
            total_steps=total,
            layout=facts.layout if facts else self._job.layout,
            layers=record.plan.layers,
            micro_batches=record.plan.micro_batches,
            placement=record.plan.placement,
            held=record.held,
            loss=loss,
            loss_finite=loss is None or math.isfinite(loss),
            step_ms=step_ms,
            tokens_per_second=tokens * 1000 / step_ms if tokens and step_ms else None,
            seconds_left=seconds_left if seconds_left < _MAX_SECONDS_LEFT else None,
            spares=len(self._roster.spares(now)),
            episodes=self._analyst.episodes,
            advice=self._analyst.advice,
            log_folder=self._log_folder,
        )

    def values(self, status: Status) -> dict[str, str | bytes]:
        """The keys that are there to be read."""
        record, facts, latest = self._record, self._record.facts, self._pace.latest
        restarting = record.active and record.active.action == "restart"
        stop = int(record.order.stop)
        if restarting and record.order.launch and not stop:
            stop = {"memory": 1, "disk": 2}.get(record.order.launch.resume.source, 0)
        values = {
            keys.STATUS: status.model_dump_json(),
            keys.WORKERS: self._workers_json(status),
            keys.TERMINATE: stop,
            keys.TRAINLOG_DIR: self._log_folder,
            keys.TOTAL_NUM_LAYERS: sum(record.plan.layers) or None,
            keys.GLOBAL_BATCH_SIZE: facts.global_batch_size if facts else None,
            keys.MICRO_BATCH_SIZE: facts.micro_batch_size if facts else None,
            keys.FINISHED: 1 if record.stage in (Stage.FINISHING, Stage.ENDED) else None,
        }
        texts: dict[str, str | bytes] = {k: str(v) for k, v in values.items() if v is not None}
        if latest:
            texts[keys.CUR_ITER_TIME] = f"{latest.measured.time_ms:.1f}"
            texts[keys.MIN_ITER_TIME] = f"{self._pace.quickest_ms:.1f}"
        if self._pace.ranks is not None:
            texts[keys.RANKS] = self._pace.ranks.tobytes()
        return texts

    def show(self, status: Status, now: float) -> None:
        # A script's own output fills the console.
        if self._job.script or status.state == Stage.ENDED:
            return
        if self._console.is_terminal:
            if (line := progress_line(status, _BAR_WIDTH)) != self._shown:
                self._console.show_progress(line)
                self._shown = line
        elif status.state == Stage.RUNNING and status.step != self._printed[0]:
            if now - self._printed[1] >= _PLAIN_LINE_SECONDS:
                log.info(progress_line(status))
                self._printed = (status.step, now)

    def _workers_json(self, status: Status) -> str:
        nodes = [(node, each) for node, each in enumerate(self._roster.statuses()) if each]
        # Comparing ten thousand workers one by one would be most of the controller's work.
        outline = [
            (each.agent, each.workers.generation, len(each.workers.ranks), not each.workers.facts)
            for _, each in nodes
        ]
        if outline != self._workers[0]:
            layout = status.layout
            workers = [
                Worker(
                    node=node,
                    host=each.host,
                    stage=layout.stage_of(info.rank),
                    replica=layout.replica_of(info.rank),
                    **info.model_dump(),
                )
                for node, each in nodes
                for info in each.workers.ranks
            ]
            self._workers = (outline, workers_json(sorted(workers, key=lambda w: w.rank)))
        return self._workers[1]
