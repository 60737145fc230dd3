"""Record a PyTorch trace of a few steps, for --profile."""

import sys

import torch

from failslow.protocol.worker_messages import Assignment

_WARM_UP_STEPS = 3
_TRACED_STEPS = 3


class Trace:
    """All ranks keep the same count, but only the first replica records."""

    def __init__(self, assignment: Assignment, rank: int) -> None:
        job = assignment.job
        self._wanted = job.settings.profile
        self._path = assignment.log_folder / f"trace_rank{rank}.json.gz"
        first_replica = assignment.launch.topology.replica_of(rank) == 0
        # Only a job that asks for a trace may wait for the log disk.
        self._records = self._wanted and first_replica and not self._path.exists()
        self._steps = 0
        self._profiler: torch.profiler.profile | None = None
        self.recording = False

    def due(self) -> bool:
        """Count a step, and say whether the trace should start or end now."""
        self._steps += 1
        return self._wanted and self._steps in (_WARM_UP_STEPS, _WARM_UP_STEPS + _TRACED_STEPS)

    def toggle(self) -> None:
        self.recording = not self.recording
        try:
            if self._profiler:
                self._profiler.stop()
                self._profiler.export_chrome_trace(str(self._path))
            elif self._records and self.recording:
                profiler = torch.profiler.profile()
                profiler.start()
                self._profiler = profiler
        except Exception as error:
            print(f"failslow: no trace was written: {error}", file=sys.stderr)
