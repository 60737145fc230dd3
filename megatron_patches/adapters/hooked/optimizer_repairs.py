"""Mend what Megatron's distributed optimizer gets wrong in its checkpoints."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core.optimizer import distrib_optimizer

from megatron_patches.adapters.hooked.call import Call, wrap
from megatron_patches.patching.functions import require
from megatron_patches.state.optimizer_shards import unchained


def _has_plain_adam() -> bool:
    return not getattr(distrib_optimizer, "HAVE_APEX_OR_TE", True)


def check() -> None:
    """Raises PatchError if a repair below would not fit."""
    if _has_plain_adam():
        optimizer = distrib_optimizer.DistributedOptimizer
        require(optimizer, "_get_main_param_and_optimizer_states", "model_param")
        require(optimizer, "_set_main_param_and_optimizer_states", "model_param", "tensors")


def mend_distributed_optimizer() -> None:
    """With PyTorch's own Adam, which counts steps for each parameter, it cannot load."""
    if _has_plain_adam():
        optimizer = distrib_optimizer.DistributedOptimizer
        wrap(optimizer, "state_dict", _state_dict)
        wrap(optimizer, "load_state_dict", _load_state_dict)
        wrap(optimizer, "_set_main_param_and_optimizer_states", _set_states)


def _state_dict(call: Call) -> Any:
    """Megatron reads the step from state that only a first step would make."""
    optimizer = call.arguments["self"]
    if optimizer.init_state_fn and not optimizer.optimizer.state:
        optimizer.init_state_fn(optimizer.optimizer, optimizer.config)
        for state in optimizer.optimizer.state.values():
            state["step"] = torch.tensor(0.0)
    return call.proceed()


def _load_state_dict(call: Call) -> None:
    """Megatron gives all parameters one step tensor, which each of them would then advance."""
    call.proceed()
    for state in call.arguments["self"].optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].clone()


def _set_states(call: Call) -> None:
    """The step has been loaded by now. The tensors lack it, or hold a stale one."""
    optimizer = call.arguments["self"]
    own = optimizer._get_main_param_and_optimizer_states(call.arguments["model_param"])
    if "step" in own:
        call.arguments["tensors"] = call.arguments["tensors"] | {"step": own["step"]}
    with torch.no_grad():
        call.proceed()


@contextlib.contextmanager
def keeping_padding(optimizer: Any) -> Iterator[None]:
    """Make a save in the distributed optimizer's fully reshardable format inside this.

    Up to 0.19, Megatron joins the buckets without their padding, and then cuts the parameters out
    at offsets that count it. So all but the first bucket would be saved shifted.
    """
    buffers = [buffer for part in unchained(optimizer) for buffer in getattr(part, "buffers", ())]
    with contextlib.ExitStack() as stack:
        for holder in (each for buffer in buffers for each in (buffer, *buffer.buckets)):
            whole = holder.grad_data.numel()
            stack.enter_context(mock.patch.object(holder, "numel_unpadded", whole))
        yield
