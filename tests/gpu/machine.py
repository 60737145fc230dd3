"""Start jobs on this machine's GPUs, however few, or on its CPU, and compare their losses."""

import contextlib
import os
import tempfile
import threading

import pytest

from failslow.node.telemetry.sensors import visible_gpus
from tests.harness import Supervisor

# On an H100, disturbed runs stayed within 2.2e-4 in bf16. Losing Adam's state costs about 2e-2.
TOLERANCE = 2e-3


def gpu_variables():
    """The harness hides the GPUs unless it is given these."""
    if not (count := len(visible_gpus(os.environ))):
        pytest.skip("needs a GPU")
    everything = ",".join(map(str, range(count)))
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", everything)}


class Machine:
    """Several threads may use it at once."""

    def __init__(self, device, folder):
        self.on_gpu, self.folder = device == "cuda", folder
        self._env = gpu_variables() if self.on_gpu else {}
        self._flags = ("--device", device, "--share-gpu")
        self._jobs, self._closed, self._starting = contextlib.ExitStack(), False, threading.Lock()
        self._undisturbed, self._locks = {}, {}

    def start(self, *arguments, env=None):
        with self._starting:
            assert not self._closed
            folder, env = tempfile.mkdtemp(dir=self.folder), self._env | (env or {})
            return self._jobs.enter_context(Supervisor(folder, *self._flags, *arguments, env=env))

    def close(self):
        with self._starting:
            self._closed = True
            self._jobs.close()

    def check_losses(self, job, arguments):
        """Every step was made once, with the loss of an undisturbed run of `arguments`."""
        steps, losses = [step["step"] for step in job.steps()], job.losses()
        assert steps == list(losses) == list(range(1, len(steps) + 1))
        expected = self._undisturbed_losses(arguments, len(steps))
        errors = [abs(losses[step] - expected[step]) for step in steps]
        print(f"{len(steps)} steps; the largest difference in loss is {max(errors):.2g}")
        assert all(error <= TOLERANCE for error in errors), f"The loss is off by {max(errors)}"

    def _undisturbed_losses(self, arguments, steps):
        with self._locks.setdefault(arguments, threading.Lock()):
            if len(self._undisturbed.get(arguments, ())) < steps:
                with self.start(*arguments) as job:
                    job.wait_for(lambda: len(job.steps()) >= steps * 5 // 4, seconds=600)
                    self._undisturbed[arguments] = job.losses()
            return self._undisturbed[arguments]
