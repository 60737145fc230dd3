"""Make this rank behave like paced or faulty hardware.

The delays happen inside the spans that are measured, and nothing else reports them, so the detector
learns of a drill as it would of a real fault.
"""

import functools
import time
from collections.abc import Sequence

import torch

from failslow.protocol.orders import Drill
from failslow.protocol.worker_messages import Assignment
from megatron_patches.profiling import gloo_probe
from megatron_patches.profiling.stopwatch import working_ns


@functools.cache
def _gpu_cycles_per_ms() -> float:
    cycles = 10_000_000
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.cuda._sleep(cycles)
    end.record()
    end.synchronize()
    return cycles / start.elapsed_time(end)


class DrillPacer:
    def __init__(self, assignment: Assignment, rank: int) -> None:
        job = assignment.job
        self._plan = assignment.launch.plan
        self._slot = self._plan.slot_of(rank)
        self._on_gpu = job.device == "cuda"
        self._pace_ms = job.trainer.pace_ms if job.trainer else 0.0
        self._factor = 1.0
        self.stretching = bool(self._pace_ms)
        """Whether work takes any longer than it really does."""
        self._slow_links: list[tuple[frozenset[int], float]] = []
        self._began_ns = 0
        self._began_event: torch.cuda.Event | None = None

    def set(self, drills: Sequence[Drill]) -> None:
        """Drills name slots, so a fault stays with the hardware when ranks move."""
        self._factor = max((d.factor for d in drills if d.slots == (self._slot,)), default=1.0)
        self.stretching = bool(self._pace_ms) or self._factor > 1
        self._slow_links = [
            (frozenset(map(self._plan.rank_in, drill.slots)), drill.megabits)
            for drill in drills
            if len(drill.slots) == 2
        ]
        gloo_probe.set_wire(self._cross_wire if self._slow_links else None)

    def begin_work(self) -> None:
        if self._on_gpu and self._factor > 1:
            self._began_event = torch.cuda.Event(enable_timing=True)
            self._began_event.record()
        elif self._pace_ms or self._factor > 1:
            self._began_ns = working_ns()

    def end_work(self, paces: float) -> None:
        """Stretch the work since `begin_work`, which a paced device does in `paces` paces."""
        if self._began_event:
            end = torch.cuda.Event(enable_timing=True)
            end.record()
            end.synchronize()
            extra_ms = self._began_event.elapsed_time(end) * (self._factor - 1)
            torch.cuda._sleep(int(extra_ms * _gpu_cycles_per_ms()))
        elif self._began_ns:
            taken_ms = (working_ns() - self._began_ns) / 1e6
            target_ms = (self._pace_ms * paces or taken_ms) * self._factor
            time.sleep(max(0, target_ms - taken_ms) / 1000)
        self._began_event, self._began_ns = None, 0

    def _cross_wire(self, ranks: tuple[int, ...], nbytes: int) -> None:
        # A collective's data go round a ring of its members.
        hops = set(map(frozenset, zip(ranks, ranks[1:] + ranks[:1], strict=True)))
        for ends, megabits in self._slow_links:
            if ends in hops:
                time.sleep(nbytes * 8 / (megabits * 1e6))
