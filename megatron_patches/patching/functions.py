"""Patch other people's functions, and fail clearly where they have changed."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

Callback = Callable[[tuple[Any, ...], dict[str, Any]], None]
"""Takes the arguments of the wrapped call."""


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


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def replace(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    require(owner, name)
    setattr(owner, name, replacement)


def surround(owner: Any, name: str, before: Callback | None, after: Callback | None) -> None:
    original = require(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if before:
            before(args, kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            if after:
                after(args, kwargs)

    setattr(owner, name, wrapped)


def as_method(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Make a function fit to replace the method `name` of a C++ class."""
    # pybind11 takes any Python method for a subclass's override, and calls it from C++ unless the
    # running frame has the method's own name. Under another name it would recurse for ever.
    function.__code__ = function.__code__.replace(co_name=name)
    return function
