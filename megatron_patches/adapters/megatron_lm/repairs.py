"""Make up for what Megatron's training loop expects of its surroundings."""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

from megatron.core import datasets, package_info
from megatron.core.datasets import utils as dataset_utils
from megatron.training import checkpointing, training

from megatron_patches.adapters.hooked.call import Call, wrap
from megatron_patches.patching.functions import returning

_HELPERS = "megatron.core.datasets.helpers_cpp"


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


def tolerate_progress_log_errors() -> None:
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
