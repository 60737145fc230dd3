"""Make up for what Megatron's training loop expects of its surroundings."""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from megatron.core import datasets, package_info
from megatron.core.datasets import utils as dataset_utils
from megatron.core.optimizer import distrib_optimizer
from megatron.training import checkpointing, training

from megatron_patches.adapters.megatron_lm.release import Call
from megatron_patches.patching.functions import require, returning
from megatron_patches.state.optimizer_shards import unchained

Wrap = Callable[[Any, str, Callable[[Call], Any]], None]

_HELPERS = "megatron.core.datasets.helpers_cpp"


def check() -> None:
    """Raises PatchError if a repair below would not fit."""
    if not distrib_optimizer.HAVE_APEX_OR_TE:
        optimizer = distrib_optimizer.DistributedOptimizer
        require(optimizer, "_get_main_param_and_optimizer_states", "model_param")
        require(optimizer, "_set_main_param_and_optimizer_states", "model_param", "tensors")


def use_installed_helpers() -> None:
    """Megatron runs make in its own folder, which a wheel lacks and a checkout may forbid."""
    has_makefile = any((Path(folder) / "Makefile").exists() for folder in datasets.__path__)
    if importlib.util.find_spec(_HELPERS):
        if not has_makefile:
            dataset_utils.compile_helpers = returning(None)
    elif library := _wheel_helpers():
        spec = importlib.util.spec_from_file_location(_HELPERS, library)
        assert spec and spec.loader
        sys.modules[_HELPERS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_HELPERS])
        dataset_utils.compile_helpers = returning(None)


def _wheel_helpers() -> str | None:
    """Only from a wheel of the checkout's own release."""
    for wheel in importlib.metadata.distributions(name="megatron-core"):
        if wheel.version.split(".")[:2] == package_info.__version__.split(".")[:2]:
            folder = Path(str(wheel.locate_file("megatron/core/datasets")))
            if library := next(folder.glob("helpers_cpp*.so"), None):
                return os.fspath(library)
    return None


def tolerate_progress_log_errors(wrap: Wrap) -> None:
    """--log-progress keeps a file in --save, and trouble with it must not end training."""
    for owner, name, hook in (
        (training, "append_to_progress_log", _append_progress),
        (checkpointing, "append_to_progress_log", _append_progress),
        (training, "get_start_time_from_progress_log", _start_time),
    ):
        if hasattr(owner, name):
            wrap(owner, name, hook)


def _append_progress(call: Call) -> None:
    with contextlib.suppress(OSError):  # Its barrier comes before the write.
        call.proceed()


def _start_time(call: Call) -> Any:
    try:
        return call.proceed()
    except (OSError, AssertionError):  # The file has gone, or lacks the job's start.
        return datetime.fromtimestamp(training._TRAIN_START_TIME), 0


def mend_distributed_optimizer(wrap: Wrap) -> None:
    """With PyTorch's own Adam, which counts steps for each parameter, it cannot load."""
    if not distrib_optimizer.HAVE_APEX_OR_TE:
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


def keep_start_time(memory_folder: Path) -> None:
    """--exit-duration-in-mins counts from the job's start, and not from each restart."""
    mark = memory_folder / "megatron-started"
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            mark.touch(exist_ok=False)
            os.utime(mark, (training._TRAIN_START_TIME,) * 2)
        training._TRAIN_START_TIME = min(training._TRAIN_START_TIME, mark.stat().st_mtime)


@contextlib.contextmanager
def unbroken_log(again: bool) -> Iterator[None]:
    """Enter the loop in this. It logs its first step apart, and counts it in the next line too."""
    log: Any = getattr(training, "training_log", None)

    def as_any_other(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("is_first_iteration", None)
        return log(*args, **kwargs)

    patched = mock.patch.object(training, "training_log", as_any_other)
    with patched if again and log else contextlib.nullcontext():
        yield
