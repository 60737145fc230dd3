"""What a training script may tell its supervisor. With no supervisor, it only counts steps.

with api.training(step=loaded_step, total_steps=1000, resumes=True) as run:
    while run.step < 1000 and not run.should_stop:
        run.end_step(loss=train_one_step())
    with run.phase("save"):
        save(run.step)
"""

import contextlib
import importlib
import operator
import os
from typing import Literal, get_args

__all__ = ["Phase", "Run", "training"]

Phase = Literal["evaluation", "save"]


class Run:
    """Get one from `training`. Every rank must make the same calls on it."""

    def __init__(self, step: int) -> None:
        self._step = step

    @property
    def step(self) -> int:
        """The number of steps finished, those before the checkpoint included."""
        return self._step

    @property
    def should_stop(self) -> bool:
        """Save now and leave the block. It turns true on all ranks at the same step."""
        return False

    def end_step(self, loss: float | None = None, tokens: int | None = None) -> None:
        """Call after the optimizer's step. `loss` is this rank's; `tokens` counts all ranks'."""
        self._step += 1

    def phase(self, name: Phase) -> contextlib.AbstractContextManager[None]:
        """Work between steps, which has its own deadline and stays out of the step times."""
        if name not in get_args(Phase):
            raise ValueError(f"There is no phase {name!r}. Use 'evaluation' or 'save'.")
        return contextlib.nullcontext()


def training(
    *, step: int = 0, total_steps: int | None = None, resumes: bool = False
) -> contextlib.AbstractContextManager[Run]:
    """Put the training loop in this block, once the process group and the model exist.

    `step` is the step that was loaded. `resumes` promises that the script, started again, goes on
    from its last save; it is then restarted after a crash or a hang. If the block is left because
    of `should_stop`, before `total_steps`, the process exits there.
    """
    step = operator.index(step)
    if step < 0:
        raise ValueError(f"step is {step}. Give the number of steps already made, from 0.")
    # A worker's subprocesses inherit its environment, but are not supervised ranks.
    if os.environ.get("FAILSLOW_WORKER_PID") != str(os.getpid()):
        return contextlib.nullcontext(Run(step))
    # First, as this is what attaches the hooks.
    importlib.import_module("torch")
    supervised = importlib.import_module("megatron_patches.adapters.pytorch.supervised")
    return supervised.training(step, total_steps, resumes)
