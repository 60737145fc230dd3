"""Patch other people's functions, and fail clearly where they have changed."""

import inspect
from collections.abc import Callable
from typing import Any


class PatchError(Exception):
    """This version of Megatron or PyTorch differs from those that a patch was written for."""


def require(owner: Any, name: str, *parameters: str) -> Callable[..., Any]:
    """The function `owner.name`, which must exist and take the named parameters."""
    where = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
    function = getattr(owner, name, None)
    if not callable(function):
        raise PatchError(f"failslow patches {where}, which this version does not have")
    if missing := [p for p in parameters if p not in inspect.signature(function).parameters]:
        raise PatchError(f"failslow patches {where}, which no longer takes {', '.join(missing)}")
    return function


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    require(owner, name)
    setattr(owner, name, replacement)
