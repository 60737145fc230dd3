"""Time a rank's forward, backward, optimizer and data work, apart from its waiting."""

import collections
import functools
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from failslow import host
from megatron_patches import gloo_probe

Span = Literal["forward_ms", "backward_ms", "layer_ms", "optimizer_ms", "data_ms"]

# Timing events can undo Megatron's overlap of computing and communication, so most steps have none.
_GPU_SAMPLE_PERIOD = 5
_MEMORY_PERIOD = 10
_MEGABYTE = 1 << 20

Method = TypeVar("Method", bound=Callable[..., Any])


def working_ns() -> int:
    """A host clock that stands still while the rank waits for its peers."""
    return time.monotonic_ns() - gloo_probe.blocked_ns()


def _harmless(method: Method) -> Method:
    @functools.wraps(method)
    def guarded(self: "Stopwatch", *args: Any) -> Any:
        if self.broken:
            return {}
        try:
            return method(self, *args)
        except Exception as error:
            self.broken = True
            print(f"failslow: this rank's measurements are off: {error!r}", file=sys.stderr)
            return {}

    return cast(Method, guarded)


class _DeviceTimes:
    """Spans on the GPU's own timeline. Events are reused, only ever queried, never waited for."""

    def __init__(self) -> None:
        self._spare: list[torch.cuda.Event] = []
        self._spans: list[tuple[Span, torch.cuda.Event, torch.cuda.Event]] = []
        self._steps = 0
        self.sampling = False

    def mark(self) -> "torch.cuda.Event | None":
        if not self.sampling or torch.cuda.is_current_stream_capturing():
            return None
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def add(self, span: Span, start: "torch.cuda.Event") -> None:
        if end := self.mark():
            self._spans.append((span, start, end))

    def end_step(self) -> dict[str, float]:
        """A sampled step's times come with the next step, by when every GPU has got through it."""
        times: dict[str, float] = collections.defaultdict(float)
        if not self.sampling and all(end.query() for _, _, end in self._spans):
            for span, start, end in self._spans:
                times[span] += start.elapsed_time(end)
                self._spare += (start, end)
            self._spans.clear()
        self._steps += 1
        self.sampling = not self._spans and self._steps % _GPU_SAMPLE_PERIOD == 1
        return times


class Stopwatch:
    def __init__(self, device: str, ranks_on_node: int) -> None:
        self.broken = self.sample_every_step = False
        self._device = _DeviceTimes() if device == "cuda" else None
        self._ranks_on_node = ranks_on_node
        self._running = False
        self._started: dict[Span, Any] = {}
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._memory: dict[str, float] = {}
        self._steps = self._blocked_ns = self._run_queue_ns = 0

    @_harmless
    def resume(self) -> None:
        self._running = True
        self._started.clear()
        self._totals.clear()
        self._blocked_ns, self._run_queue_ns = gloo_probe.blocked_ns(), host.run_queue_ns()

    def pause(self) -> None:
        self._running = False

    @property
    def timing(self) -> bool:
        """Whether this step's passes are being timed."""
        return self._running and (not self._device or self._device.sampling)

    def start(self, span: Span) -> None:
        # Loading data is the host's work on any device.
        if self._running and (not self._device or span == "data_ms"):
            self._started[span] = working_ns()
        elif self.timing:
            self._start_on_device(span)

    def stop(self, span: Span) -> None:
        start = self._started.pop(span, None)
        if isinstance(start, int):
            self._totals[span] += (working_ns() - start) / 1e6
        elif start:
            self._stop_on_device(span, start)

    @_harmless
    def _start_on_device(self, span: Span) -> None:
        assert self._device
        self._started[span] = self._device.mark()

    @_harmless
    def _stop_on_device(self, span: Span, start: "torch.cuda.Event") -> None:
        assert self._device
        self._device.add(span, start)

    def count_tokens(self, tokens: int) -> None:
        if self._running:
            self._totals["tokens"] += tokens

    @_harmless
    def end_step(self, time_ms: float) -> dict[str, float]:
        """This step's measurements, by column of RANK_ROW."""
        measured = dict(self._totals)
        if self._device:
            measured |= self._device.end_step()
        if "forward_ms" in measured:
            measured["compute_ms"] = measured["forward_ms"] + measured.get("backward_ms", 0)
        if not self._device:
            measured["wait_ms"] = (gloo_probe.blocked_ns() - self._blocked_ns) / 1e6
        elif "compute_ms" in measured:
            busy_ms = measured["compute_ms"] + measured.get("optimizer_ms", 0)
            measured["wait_ms"] = max(0, time_ms - busy_ms)
        measured["cpu_wait_ms"] = (host.run_queue_ns() - self._run_queue_ns) / 1e6
        if self._steps % _MEMORY_PERIOD == 0:
            self._memory = self._measure_memory()
        self._steps += 1
        self.resume()
        return measured | self._memory

    def _measure_memory(self) -> dict[str, float]:
        if self._device:
            used = torch.cuda.max_memory_reserved()
            free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - used
        else:
            used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            free = host.memory_room() // self._ranks_on_node
        return {"memory_used_mb": used / _MEGABYTE, "memory_free_mb": max(0, free) / _MEGABYTE}
