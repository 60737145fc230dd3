"""Where in PyTorch the recorder is called. Classes are patched, so a model pickles as before."""

import functools
import importlib
import sys
import threading
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data.dataloader import _BaseDataLoaderIter

from megatron_patches.adapters.pytorch import megatron_core
from megatron_patches.adapters.pytorch.recorder import Recorder
from megatron_patches.patching.functions import surround
from megatron_patches.patching.import_hook import after_import

_FSDP = "torch.distributed.fsdp"


def attach(recorder: Recorder) -> None:
    surround(torch.optim.Optimizer, "__init__", None, lambda *_: recorder.optimizer_made())
    register_optimizer_step_pre_hook(recorder.optimizer_begins)
    register_optimizer_step_post_hook(recorder.optimizer_ends)
    surround(
        torch.autograd,
        "backward",
        lambda args, kwargs: recorder.backward_begins(args[0] if args else kwargs.get("tensors")),
        lambda *_: recorder.backward_ends(),
    )
    surround(
        _BaseDataLoaderIter,
        "__next__",
        lambda *_: recorder.loading_begins() if _in_main_thread() else None,
        lambda *_: recorder.loading_ends() if _in_main_thread() else None,
    )
    _hook_ddp(recorder)
    megatron_core.attach(recorder)
    after_import(_FSDP, functools.partial(_hook_fully_shard, recorder))
    after_import(_FSDP, functools.partial(_hook_fsdp1, recorder))


def _in_main_thread() -> bool:
    """A thread that fetches batches ahead does not hold the step up."""
    return threading.current_thread() is threading.main_thread()


def _hook_ddp(recorder: Recorder) -> None:
    sizes: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    @torch._disable_dynamo
    def expect_reduction(ddp: Any) -> None:
        if torch.is_grad_enabled() and ddp.require_backward_grad_sync:
            if ddp not in sizes:
                sizes[ddp] = sum(p.nbytes for p in ddp.parameters() if p.requires_grad)
            recorder.will_reduce(ddp.process_group, sizes[ddp])

    # The Python reducer exists so that DDP compiles as one graph, which a hook would break.
    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not getattr(args[0], "_use_python_reducer", False):
            recorder.forward_begins(args[1:], kwargs)

    def end(args: tuple[Any, ...], _: dict[str, Any]) -> None:
        if not getattr(args[0], "_use_python_reducer", False):
            recorder.forward_ends()
            expect_reduction(args[0])

    # The wait for rank 0's buffers comes before the forward pass, and stays out of it.
    surround(DistributedDataParallel, "_pre_forward", None, begin)
    surround(DistributedDataParallel, "_post_forward", end, None)
    surround(
        DistributedDataParallel,
        "_distributed_broadcast_coalesced",
        lambda args, _: recorder.broadcast_begins(args[0].process_group, args[1]),
        lambda *_: recorder.collective_ends(),
    )


def _hook_fully_shard(recorder: Recorder) -> None:
    state = importlib.import_module(f"{_FSDP}._fully_shard._fsdp_state").FSDPState
    group = importlib.import_module(f"{_FSDP}._fully_shard._fsdp_param_group").FSDPParamGroup

    def begin(args: tuple[Any, ...], _: dict[str, Any]) -> None:
        if args[0]._is_root and not torch.compiler.is_compiling():
            recorder.forward_begins(*args[2:4])

    def end(args: tuple[Any, ...], _: dict[str, Any]) -> None:
        if args[0]._is_root and not torch.compiler.is_compiling():
            recorder.forward_ends()

    surround(state, "_pre_forward", None, begin)
    surround(state, "_post_forward", end, None)
    _leave_out(recorder, group, "wait_for_unshard", "post_backward")


def _hook_fsdp1(recorder: Recorder) -> None:
    module = sys.modules[f"{_FSDP}.fully_sharded_data_parallel"]
    surround(
        module.FullyShardedDataParallel,
        "forward",
        lambda args, kwargs: recorder.forward_begins(args[1:], kwargs),
        lambda *_: recorder.forward_ends(),
    )
    _leave_out(recorder, module, "_pre_forward_unshard")
    _leave_out(recorder, sys.modules[f"{_FSDP}._runtime_utils"], "_pre_backward_hook")


def _leave_out(recorder: Recorder, owner: Any, *names: str) -> None:
    """In these functions a GPU's compute stream is made to wait for a collective."""

    def begin(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            recorder.wait_begins()

    def end(*_: Any) -> None:
        if not torch.compiler.is_compiling():
            recorder.wait_ends()

    for name in names:
        surround(owner, name, begin, end)
