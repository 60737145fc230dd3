"""Supervise an unchanged script that calls `megatron.training.pretrain`.

Importing this package imports neither PyTorch nor Megatron: the script does, in its own order.
"""

import os
from collections.abc import Callable
from typing import Any

_ASSIGNMENT_VARIABLE = "FAILSLOW_ASSIGNMENT"
_hooks: Any = None


def install(await_rank: Callable[[], None], on_cpu: Callable[[], None]) -> None:
    """Call once `megatron.training` has been imported.

    A process that is no rank yet stays safe to fork, and calls `await_rank` before any hook runs.
    A rank with no GPU calls `on_cpu`.
    """
    global _hooks
    from megatron_patches.adapters.megatron_lm.hooks import Hooks

    _hooks = Hooks(await_rank, on_cpu)
    if _ASSIGNMENT_VARIABLE in os.environ:
        enter_worker()


def enter_worker() -> None:
    """Call when a process becomes a rank, whether or not it has imported Megatron yet."""
    if _hooks:
        _hooks.enter_worker()
