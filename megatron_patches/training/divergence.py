"""Keep a step or a state that is not finite from being counted, saved or handed over."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from megatron_patches.runtime.session import Session
from megatron_patches.training.trainer import Built, StepResult

# fp16 skips a step that overflows, but a lower loss scale cannot cure the forward pass.
_MAX_SKIPPED_BAD_LOSSES = 20


def is_finite(tensor: torch.Tensor) -> bool:
    """It needs no memory beside the tensor's own. Packed and quantised types pass unseen."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.element_size() > 1
    if not (plain and tensor.is_floating_point() and tensor.numel()):
        return True
    return all(map(math.isfinite, tensor.detach().aminmax()))


def state_is_finite(chunks: Sequence[torch.nn.Module], optimizer: Any) -> bool:
    return all(map(is_finite, _tensors(chunks, optimizer)))


def _tensors(chunks: Sequence[torch.nn.Module], optimizer: Any) -> Iterator[torch.Tensor]:
    """No buffers, as a mask may well hold infinities."""
    for chunk in chunks:
        yield from chunk.parameters()
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        for master, state in getattr(getattr(part, "optimizer", None), "state", {}).items():
            yield from (t for t in (master, *state.values()) if isinstance(t, torch.Tensor))


class DivergenceGuard:
    """Its checks return only if all is well on this rank. They need no collective."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._skipped_bad_losses = 0
        self._checked_step: int | None = None

    def check_step(self, step: int, result: StepResult) -> float | None:
        """Returns the loss to report."""
        loss = None if result.loss is None else float(result.loss)
        bad_loss = loss is not None and not math.isfinite(loss)
        self._skipped_bad_losses = self._skipped_bad_losses + 1 if bad_loss else 0
        if result.skipped and self._skipped_bad_losses < _MAX_SKIPPED_BAD_LOSSES:
            return None if bad_loss else loss
        if bad_loss:
            self._session.diverged(step, "the loss is not finite", result.own_loss_is_bad())
        if not math.isfinite(result.gradient_norm or 0):
            self._session.diverged(step, "the gradient norm is not finite", False)
        return loss

    def check_state(self, step: int, built: Built) -> None:
        """Call before the state is put anywhere: an update can overflow after a finite loss."""
        if step != self._checked_step and not state_is_finite(built.chunks, built.optimizer):
            self._session.diverged(step, "the weights or their moments are not finite", False)
        self._checked_step = step
