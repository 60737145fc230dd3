"""Hooks that stay around a function, whatever a script's own patches put in its place."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

Hook = Callable[[Callable[..., Any], inspect.Signature, tuple[Any, ...], dict[str, Any]], Any]
"""Takes the function, its signature and the arguments of a call."""

_UNNAMED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass
class _Target:
    name: str
    owners: list[ModuleType]
    hook: Hook
    signature: inspect.Signature
    wrappers: dict[Any, Any] = field(default_factory=dict)
    """By the function that each wraps."""
    running: set[int] = field(default_factory=set)
    """The threads that are inside the function."""


class HookSet:
    def __init__(self) -> None:
        self._targets: dict[str, _Target] = {}

    def add(self, name: str, owners: Iterable[ModuleType], hook: Hook) -> None:
        """The first owner has the function, and the others may. Nothing is patched yet."""
        holders = [owner for owner in owners if hasattr(owner, name)]
        signature = inspect.signature(getattr(holders[0], name))
        self._targets[name] = _Target(name, holders, hook, signature)

    def apply(self, names: Iterable[str] | None = None) -> None:
        """Put the hooks around whatever has these names now, unless they are there already."""
        targets = [self._targets[name] for name in names or self._targets]
        for target in targets:
            for owner in target.owners:
                function = getattr(owner, target.name)
                if function not in target.wrappers.values():
                    setattr(owner, target.name, _wrapper(target, function))
        # A replacement calls its fellows by the names that its own module imported.
        for namespace in list(self._namespaces()):
            for target in targets:
                function = namespace.get(target.name)
                if inspect.isfunction(function) and function in target.wrappers:
                    namespace[target.name] = target.wrappers[function]

    def _namespaces(self) -> Iterator[dict[str, Any]]:
        """Those of the functions that come from outside their owner's package."""
        for target in self._targets.values():
            package = target.owners[0].__name__.partition(".")[0]
            for function in target.wrappers:
                namespace = getattr(function, "__globals__", {})
                if namespace.get("__name__", package).partition(".")[0] != package:
                    yield namespace


def _wrapper(target: _Target, function: Any) -> Any:
    if function in target.wrappers:
        return target.wrappers[function]
    own = inspect.signature(function, follow_wrapped=False)
    # A patch that only passes its arguments on has no names for them.
    passes_on = any(parameter.kind in _UNNAMED for parameter in own.parameters.values())

    def proceed(names: list[str], count: int, /, *args: Any, **kwargs: Any) -> Any:
        """What the caller gave by name stays so, as a patch may look for it there."""
        moved = dict(zip(names[count:], args[count:], strict=False))
        target.running.add(threading.get_ident())
        try:
            return function(*args[:count], **moved, **kwargs)
        finally:
            target.running.discard(threading.get_ident())

    @functools.wraps(function)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        # A patch may call the hooked function that it replaced. Only the outer hook acts.
        if threading.get_ident() in target.running:
            return function(*args, **kwargs)
        signature = target.signature if passes_on and _fits(target.signature, args, kwargs) else own
        call = functools.partial(proceed, list(signature.parameters), len(args))
        return target.hook(call, signature, args, kwargs)

    target.wrappers[function] = hooked
    return hooked


def _fits(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True
