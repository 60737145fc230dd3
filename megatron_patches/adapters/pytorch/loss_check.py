"""Notice that a script which reports no loss has diverged."""

import math

import torch

# Loss scaling and the script's own checks skip a bad step or two.
_BAD_STEPS = 3


class LossCheck:
    """It never waits for a GPU, and so sees a loss there a step or two late."""

    def __init__(self) -> None:
        self._loss: torch.Tensor | None = None
        self._copy: torch.Tensor | None = None
        self._bad_steps = 0

    def backward_from(self, root: torch.Tensor) -> None:
        if type(root) is torch.Tensor and root.numel() == 1:
            self._loss = root.detach()

    def first_bad_step(self, step: int) -> int | None:
        """Call as each step ends. It answers once for each run of bad steps."""
        loss, self._loss = self._loss, None
        if loss is None:
            return None
        if loss.device.type == "cuda":
            if self._copy is None:
                self._copy = torch.zeros((), dtype=torch.float32, device="cpu", pin_memory=True)
            loss = self._copy.copy_(loss.reshape(()), non_blocking=True)
        self._bad_steps = 0 if math.isfinite(loss.item()) else self._bad_steps + 1
        return step - _BAD_STEPS + 1 if self._bad_steps == _BAD_STEPS else None
