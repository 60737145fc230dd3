"""A call that a hook has caught."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


class Call:
    """Its arguments go by name, whichever release has the function."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._function, self._bound = function, signature.bind(*args, **kwargs)
        self.parameters = signature.parameters
        self.arguments = self._bound.arguments

    def proceed(self) -> Any:
        return self._function(*self._bound.args, **self._bound.kwargs)


def wrap(owner: Any, name: str, hook: Callable[[Call], Any]) -> None:
    original = getattr(owner, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(Call(original, signature, args, kwargs))

    setattr(owner, name, hooked)
