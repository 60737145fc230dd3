"""What a training script holds while it trains. `failslow.api` is its public name."""

import contextlib
from typing import Literal, get_args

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
