"""Supervise an unchanged script that calls `megatron.training.pretrain`.

Importing this package imports neither PyTorch nor Megatron.
"""

import contextlib
import functools
import importlib
import os
import re
import sys
from typing import Any

from megatron_patches.patching.import_hook import after_import

_ASSIGNMENT_VARIABLE = "FAILSLOW_ASSIGNMENT"
_SLOW_IMPORTS = (
    "megatron.training",
    "megatron.core.models.gpt",
    "megatron.core.datasets.gpt_dataset",
    "megatron.core.datasets.blended_megatron_dataset_builder",
)
_CHOOSES_ITS_MEGATRON = re.compile(rb"\bsys\.path\.(insert|append|extend)\b")


def preload() -> None:
    """Import what is slow, and hook it. No rank exists yet, and forking stays safe."""
    with contextlib.suppress(OSError), open(sys.argv[0], "rb") as script:
        if _CHOOSES_ITS_MEGATRON.search(script.read()):
            return
    try:
        for name in _SLOW_IMPORTS:
            importlib.import_module(name)
    except ImportError:
        # The script's own import either works or says what is missing.
        return
    _hooks()
    if _ASSIGNMENT_VARIABLE in os.environ:
        install()


def enter_worker() -> None:
    """For a worker that came from a preloading process, before its script runs."""
    after_import("megatron.training", install)


def install() -> None:
    """Call in a worker, once `megatron.training` has been imported. It may be called again."""
    _hooks().enter_worker()


@functools.cache
def _hooks() -> Any:
    from megatron_patches.adapters.megatron_lm.hooks import Hooks

    return Hooks()
