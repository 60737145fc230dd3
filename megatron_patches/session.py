"""A rank's side of supervision: report each step, and follow what all ranks have agreed on."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from typing import NoReturn

from failslow.protocol import Directives, Facts, Notice, Phase, Stop, Stopped
from failslow.signals import WORKER_STOP_SIGNALS
from failslow.worker_protocol import PhaseChange, Ready, StepReport
from megatron_patches import gloo_probe
from megatron_patches.agreement import Ballot, on_any_rank
from megatron_patches.channel import Channel
from megatron_patches.drill import Drills
from megatron_patches.hardware_test import run_test
from megatron_patches.stopwatch import Stopwatch
from megatron_patches.trace import Trace


class Session:
    """Make one once the process group exists. Every rank must make the same calls on it."""

    def __init__(self, channel: Channel, save_seconds: float | None = None) -> None:
        self.channel = channel
        self.assignment = assignment = channel.assignment
        self.stop = Stop.NO
        """How all ranks have agreed to stop, at this step."""
        self.save_due = False
        self.micro_batches = assignment.launch.plan.micro_batches
        """For each replica, in the coming step. Empty for the trainer's own even split."""
        job = assignment.job
        self.stopwatch = Stopwatch(job.device, job.nproc_per_node)
        self.drills = Drills(assignment, channel.rank)
        self._trace = Trace(assignment, channel.rank)
        self._save_seconds = save_seconds
        self._saved_at = time.monotonic()
        self._signalled = False
        self._applied = Directives(serial=-1)
        self._offered = assignment.directives
        self._ballot: Ballot | None = None
        self._routine = False
        self._step_began_ns = time.monotonic_ns()
        # Were a barrier the first collective, PyTorch would guess the GPU from the global rank.
        on_any_rank(False)

    def catch_stop_signals(self) -> None:
        """Schedulers signal every process of a job, and not only its supervisor."""
        for number in WORKER_STOP_SIGNALS:
            signal.signal(number, lambda *_: setattr(self, "_signalled", True))

    def ready(self, facts: Facts, layers: tuple[int, ...] = (), state_bytes: int = 0) -> None:
        """Set-up is over. Look at `stop` before the first step."""
        self.channel.send(Ready(facts=facts, layers=layers, state_bytes=state_bytes))
        self._cast()
        self._agree()
        self._start_clock()

    def end_step(
        self,
        step: int,
        loss: float | None = None,
        batch_size: int | None = None,
        tokens: int | None = None,
    ) -> None:
        """`tokens` counts the whole step's. Look at `stop` and `save_due` afterwards."""
        now_ns = time.monotonic_ns()
        time_ms = (now_ns - self._step_began_ns) / 1e6
        report = StepReport(
            step=step,
            time_ms=time_ms,
            ended_at=time.time(),
            ended_ns=now_ns,
            routine=self._routine and not self._trace.recording,
            loss=loss,
            batch_size=batch_size,
            tokens=tokens,
            applied=self._applied.serial,
            measured=self.stopwatch.end_step(time_ms),
        )
        self.channel.send(report)
        self._step_began_ns, self._routine = now_ns, True
        if self._trace.due():
            with self.phase("test"):
                self._trace.toggle()
        self._agree()

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Work between steps. It has its own deadline, and stays out of the step times."""
        self.channel.send(PhaseChange(phase=phase))
        self.stopwatch.pause()
        try:
            yield
        finally:
            if phase == "save":
                self._saved_at, self.save_due = time.monotonic(), False
            self.channel.send(PhaseChange(phase="step"))
            self._start_clock()

    def notice(self, event: str, message: str, warning: bool = False, **fields: float) -> None:
        """Add to the job's event log, and show it to the operator."""
        self.channel.send(Notice(event=event, message=message, warning=warning, fields={**fields}))

    def decline_stop(self, problem: str, step: int) -> None:
        """Train on. The ranks try again while the order to stop stands."""
        self.stop, self._signalled = Stop.NO, False
        if self.channel.rank == 0:
            message = f"Step {step} could not be saved: {problem}"
            self.notice("stop_declined", message, warning=True, step=step)

    def report_stopped(self, stopped: Stopped) -> None:
        """Tell the agent, once every rank has its state where `stopped` says."""
        on_any_rank(False)
        sys.stdout.flush()
        sys.stderr.flush()
        self.channel.send_last(stopped)

    def leave(self, stopped: Stopped) -> NoReturn:
        """Exit at once: tearing down the interpreter would lengthen a restart's pause."""
        self.report_stopped(stopped)
        os._exit(0)

    def _start_clock(self) -> None:
        self.stopwatch.resume()
        self._step_began_ns, self._routine = time.monotonic_ns(), False

    def _cast(self) -> None:
        command = self.channel.command()
        self._offered = command.directives
        overdue = self._save_seconds and time.monotonic() - self._saved_at > self._save_seconds
        stop = Stop.SAVE if self._signalled else command.stop
        serial = self._offered.serial
        self._ballot = Ballot([stop, bool(overdue and not self.save_due), serial, -serial])

    def _agree(self) -> None:
        assert self._ballot, "ready() comes first"
        stop, save_due, newest, oldest = self._ballot.read()
        self.stop, self.save_due = max(self.stop, Stop(stop)), bool(save_due)
        if newest == -oldest and newest != self._applied.serial:
            self._apply(self._offered)
        self._cast()

    def _apply(self, directives: Directives) -> None:
        earlier, self._applied = self._applied, directives
        self.micro_batches = directives.micro_batches or self.micro_batches
        self.drills.set(directives.drills)
        self.stopwatch.sample_every_step = directives.sample_every_step
        if directives.test and directives.test_id != earlier.test_id:
            with self.phase("test"), gloo_probe.unrecorded():
                self.channel.send(run_test(directives.test_id, directives.test, self.drills))
