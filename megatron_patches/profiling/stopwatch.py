"""Time a rank's forward, backward, optimizer, data and host work, apart from its waiting."""

import collections
import functools
import resource
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from failslow.measure.step import PART_COLUMNS
from failslow.system import host
from megatron_patches.profiling import garbage, gloo_probe
from megatron_patches.profiling.stream_waits import StreamWaits
from megatron_patches.profiling.timeline import DeviceTimeline, Span, Timeline, Wait, working_ns

__all__ = ["Span", "Stopwatch", "working_ns"]

# Timing events cost the host time, and can undo Megatron's overlap of computing and
# communication, so most steps have none. Each period divides the next, so that ranks with
# different periods still sample the same steps.
_SAMPLE_PERIODS = (5, 10, 20, 40, 80, 160)
# Estimates of what a sample and each of its marks cost, and the share of all time that they get.
_SAMPLE_MS, _MARK_MS, _SAMPLING_BUDGET = 0.4, 0.02, 0.001
# The detector learns each rank's usual cost from the first samples, so those come quickly.
_LEARNING_STEPS = 50
_MAX_UNREAD_STEPS = 4
# A script may never end a step.
_MAX_MARKS = 200_000
_MEMORY_PERIOD = 10
_MEGABYTE = 1 << 20
_BUSY = ("compute_ms", "optimizer_ms", "data_ms", "host_ms")

Method = TypeVar("Method", bound=Callable[..., Any])


def _harmless(method: Method) -> Method:
    @functools.wraps(method)
    def guarded(self: "Stopwatch", *args: Any) -> Any:
        if self.broken:
            return {}
        try:
            return method(self, *args)
        except Exception as error:
            self.broken = True
            self.pause()
            print(f"failslow: this rank's measurements are off: {error!r}", file=sys.stderr)
            return {}

    return cast(Method, guarded)


class Stopwatch:
    def __init__(self, device: str, ranks_on_node: int) -> None:
        self.broken = self.sample_every_step = False
        self.timing = False
        """Whether this step is being timed. On a GPU, only a sample of the steps are."""
        self._on_gpu, self._ranks_on_node = device == "cuda", ranks_on_node
        self._timeline = Timeline()
        self._started: dict[Span, int] = {}
        self._waiting: list[tuple[Wait, int, Any]] = []
        self._stream_waits = StreamWaits(self.wait_begins, self.wait_ends)
        self._stream: Any = None
        self._side_stream_waited = False
        self._spare_events: list[torch.cuda.Event] = []
        self._unread: collections.deque[DeviceTimeline] = collections.deque()
        self._period = _SAMPLE_PERIODS[0]
        self._memory: dict[str, float] = {}
        self._steps = self._blocked_ns = self._run_queue_ns = 0
        self._collected_ns = garbage.paused_ns()

    @_harmless
    def resume(self) -> None:
        """A step begins after other work. A GPU does not sample it, as it is not a usual one."""
        self.pause()
        self._collected_ns = garbage.paused_ns()
        if not self._on_gpu:
            self._begin_step(Timeline())

    def pause(self) -> None:
        """Time nothing until the next step begins."""
        if self.timing and isinstance(self._timeline, DeviceTimeline):
            self._timeline.release()
        self.timing = False
        self._stream_waits.unwatch()

    def start(self, span: Span) -> None:
        if self.timing:
            self._start(span)

    def stop(self, span: Span) -> None:
        if self.timing and span in self._started:
            self._stop(span)

    @_harmless
    def _start(self, span: Span) -> None:
        self._started[span] = self._mark_span()

    @_harmless
    def _stop(self, span: Span) -> None:
        if span == "layer_ms":
            # Behind a frozen embedding, no gradient marks the end of the first layer.
            for part in PART_COLUMNS.values():
                self.stop(part)
        self._timeline.intervals.append((span, self._started.pop(span), self._mark_span()))

    @_harmless
    def wait_begins(self, joining: Any = None) -> bool:
        """From here the rank waits for its peers, or the stream `joining` for another stream.

        Returns whether that is being timed, in which case `wait_ends` must follow.
        """
        if not self.timing:
            return False
        kind: Wait = "wait"
        stream = joining
        if joining is not None:
            if not self._side_stream_waited or joining != self._stream:
                return False
            kind = "join"
        elif self._on_gpu:
            stream = torch.cuda.current_stream(self._stream.device)
            if stream != self._stream:
                kind, self._side_stream_waited = "side_wait", True
        self._waiting.append((kind, self._mark(stream), stream))
        return True

    @_harmless
    def wait_ends(self) -> None:
        if self.timing and self._waiting:
            kind, start, stream = self._waiting.pop()
            self._timeline.intervals.append((kind, start, self._mark(stream)))

    def count_tokens(self, tokens: int) -> None:
        if self.timing:
            measured = self._timeline.measured
            measured["tokens"] = measured.get("tokens", 0) + tokens

    @_harmless
    def end_step(self, time_ms: float) -> dict[str, float]:
        """By column of RANK_ROW: this step's measurements, or on a GPU an earlier step's."""
        measured = self._end_device_step(time_ms) if self._on_gpu else self._end_host_step()
        if not self._steps or (measured if self._on_gpu else self._steps % _MEMORY_PERIOD == 0):
            self._memory = self._measure_memory()
        due = self.sample_every_step or self._steps % self._period == 0
        self._steps += 1
        if not self._on_gpu:
            self._begin_step(Timeline())
        elif due and len(self._unread) < _MAX_UNREAD_STEPS:
            self._stream_waits.watch()
            self._begin_step(DeviceTimeline(self._spare_events))
        else:
            self._stream_waits.unwatch()
        before_ns, self._collected_ns = self._collected_ns, garbage.paused_ns()
        return measured | self._memory | {"gc_ms": (self._collected_ns - before_ns) / 1e6}

    def _begin_step(self, timeline: Timeline) -> None:
        self.timing, self._timeline, self._side_stream_waited = True, timeline, False
        self._started.clear()
        self._waiting.clear()
        self._blocked_ns, self._run_queue_ns = gloo_probe.blocked_ns(), host.run_queue_ns()
        self._mark_span()

    def _finish_timeline(self) -> bool:
        """False if this step was not timed to its end."""
        if self.timing:
            self._mark_span()
            self._timeline.measured["cpu_wait_ms"] = (
                host.run_queue_ns() - self._run_queue_ns
            ) / 1e6
        whole, self.timing = self.timing, False
        return whole

    def _end_host_step(self) -> dict[str, float]:
        if not self._finish_timeline():
            return {}
        wait_ms = (gloo_probe.blocked_ns() - self._blocked_ns) / 1e6
        return self._timeline.totals() | self._timeline.measured | {"wait_ms": wait_ms}

    def _end_device_step(self, time_ms: float) -> dict[str, float]:
        """A sampled step's times come with the next step, by when every GPU has got through it."""
        measured: dict[str, float] = {}
        # Reading an event would spoil the capture of a CUDA graph.
        if self._unread and not torch.cuda.is_current_stream_capturing() and self._unread[0].read():
            sample = self._unread.popleft()
            measured = sample.totals() | sample.measured
            sample.release()
            if "compute_ms" in measured:
                busy_ms = sum(measured.get(name, 0) for name in _BUSY)
                measured["wait_ms"] = max(0, measured["sampled_step_ms"] - busy_ms)
        if self._finish_timeline():
            self._timeline.measured["sampled_step_ms"] = time_ms
            self._unread.append(cast(DeviceTimeline, self._timeline))
            if self._steps >= _LEARNING_STEPS:
                self._period = _affordable_period(self._timeline.marks, time_ms)
        return measured

    def _mark_span(self) -> int:
        """The stream that spans begin and end on is the compute stream."""
        if self._on_gpu:
            self._stream = torch.cuda.current_stream()
        return self._mark(self._stream)

    def _mark(self, stream: Any) -> int:
        if self._timeline.marks < _MAX_MARKS and not (self._on_gpu and _capturing(stream)):
            return self._timeline.mark(stream)
        self.pause()
        return 0

    def _measure_memory(self) -> dict[str, float]:
        if self._on_gpu:
            used = torch.cuda.max_memory_reserved()
            free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - used
        else:
            used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            free = host.memory_room() // self._ranks_on_node
        return {"memory_used_mb": used / _MEGABYTE, "memory_free_mb": max(0, free) / _MEGABYTE}


def _capturing(stream: Any) -> bool:
    # A script need not select its GPU, and asking about another would take memory there.
    with torch.cuda.device(stream.device):
        return torch.cuda.is_current_stream_capturing()


def _affordable_period(marks: int, time_ms: float) -> int:
    cost_ms = _SAMPLE_MS + marks * _MARK_MS
    enough = (p for p in _SAMPLE_PERIODS if cost_ms <= p * time_ms * _SAMPLING_BUDGET)
    return next(enough, _SAMPLE_PERIODS[-1])
