"""Turn the local ranks' reports and the probe's rings into one summary for each step."""

import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from failslow.measure import RANK_ROW, rank_rows
from failslow.node.sensors import Sensors
from failslow.probe.monitor import CallMonitor
from failslow.protocol import Memberships, Notice, Report, StepSummary
from failslow.worker_protocol import StepReport

_MOST_OPEN_STEPS = 64
_STEPS_BEFORE_SILENCE_COUNTS = 5
_SECONDS_BEFORE_SILENCE_COUNTS = 600

Result = TypeVar("Result")


class Telemetry:
    def __init__(
        self,
        node: int,
        generation: int,
        ranks: list[int],
        rings: Path | None,
        sensors: Sensors,
        send: Callable[[Report], None],
    ) -> None:
        """`ranks` are this node's, by local rank. `rings` is None with nothing to probe."""
        self._node, self._generation, self._ranks = node, generation, ranks
        self._sensors, self._send = sensors, send
        self._monitor = CallMonitor(rings) if rings else None
        self._open: dict[int, dict[int, tuple[StepReport, bytes]]] = defaultdict(dict)
        self._began = time.monotonic()
        self._reported = self._warned_of_silence = False
        self._steps = 0

    def add(self, rank: int, report: StepReport) -> None:
        if not self._reported:
            self._reported = True
            self._open.clear()
        rows = self._ask(lambda monitor: monitor.take(rank, report.ended_ns).tobytes())
        self._collect(rank, report, rows or b"")

    def poll(self, infer_steps: bool) -> int:
        """Call about once a second. Returns how many calls the probe has seen."""
        if infer_steps and not self._reported:
            for step in self._ask(CallMonitor.inferred_steps) or ():
                report = StepReport(
                    step=step.index,
                    time_ms=step.time_ms,
                    ended_at=time.time() - (time.monotonic_ns() - step.end_ns) / 1e9,
                    ended_ns=step.end_ns,
                    measured={"wait_ms": step.wait_ms},
                )
                self._collect(step.rank, report, step.traffic.tobytes())
        self._pass_on_memberships()
        calls = self._ask(CallMonitor.calls_seen)
        overdue = time.monotonic() - self._began > _SECONDS_BEFORE_SILENCE_COUNTS
        expected = self._steps >= _STEPS_BEFORE_SILENCE_COUNTS or (infer_steps and overdue)
        if calls == 0 and expected and not self._warned_of_silence:
            self._warned_of_silence = True
            self._warn(
                "probe_silent",
                "the probe saw no calls. If NCCL is linked statically, --device-timing can "
                "still see it",
            )
        return calls or 0

    def positions(self) -> tuple[tuple[int, ...], ...]:
        self._pass_on_memberships()
        return tuple(map(tuple, self._ask(CallMonitor.positions) or ()))

    def set_device_timing(self, on: bool) -> None:
        self._ask(functools.partial(CallMonitor.set_device_timing, on=on))

    def close(self) -> None:
        if dropped := self._ask(CallMonitor.dropped):
            self._warn("probe_dropped", f"full rings dropped {dropped} records")
        self._ask(CallMonitor.close)
        self._monitor = None

    def _ask(self, question: Callable[[CallMonitor], Result]) -> Result | None:
        try:
            return question(self._monitor) if self._monitor else None
        except Exception as error:
            self._monitor = None
            self._warn("telemetry_off", f"the probe's records are no longer read: {error!r}")
            return None

    def _warn(self, event: str, text: str) -> None:
        self._send(Notice(event=event, message=f"Node {self._node}: {text}", warning=True))

    def _pass_on_memberships(self) -> None:
        if rows := self._ask(CallMonitor.new_memberships):
            self._send(Memberships(generation=self._generation, rows=tuple(map(tuple, rows))))

    def _collect(self, rank: int, report: StepReport, traffic: bytes) -> None:
        if rank not in self._ranks:
            return
        self._open[report.step][rank] = (report, traffic)
        if len(self._open[report.step]) == len(self._ranks):
            self._summarise(self._open.pop(report.step))
        elif len(self._open) > _MOST_OPEN_STEPS:
            # Some rank does not report steps at all, or is far behind.
            self._summarise(self._open.pop(min(self._open)))

    def _summarise(self, by_rank: dict[int, tuple[StepReport, bytes]]) -> None:
        if self._steps < _STEPS_BEFORE_SILENCE_COUNTS:
            self._pass_on_memberships()
        self._steps += 1
        reports = [report for report, _ in by_rank.values()]
        rows = []
        for rank, (report, _) in by_rank.items():
            values = self._sensors.read(self._ranks.index(rank)) | report.measured | {"rank": rank}
            rows.append(tuple(values.get(name, blank) for name, blank in _BLANK_ROW.items()))
        losses = [report.loss for report in reports if report.loss is not None]
        summary = StepSummary(
            node=self._node,
            generation=self._generation,
            step=reports[0].step,
            time_ms=statistics.fmean(report.time_ms for report in reports),
            ended_at=max(report.ended_at for report in reports),
            routine=all(report.routine for report in reports),
            loss=statistics.fmean(losses) if losses else None,
            batch_size=reports[0].batch_size,
            tokens=reports[0].tokens,
            applied=reports[0].applied,
            ranks=np.array(rows, RANK_ROW).tobytes(),
            traffic=b"".join(traffic for _, traffic in by_rank.values()),
        )
        self._send(summary)


_BLANK_ROW: dict[str, Any] = dict(zip(RANK_ROW.names or (), rank_rows(1)[0].item(), strict=True))
