"""The calls that make a GPU's stream wait for other ranks, or for another stream.

They are wrapped only during sampled steps, so other steps pay nothing.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megatron_patches.patching.functions import as_method
from megatron_patches.profiling.gloo_probe import METHODS

Condition = Callable[[tuple[Any, ...], dict[str, Any]], bool]


class StreamWaits:
    """`begin` is called before each such call, and `end` after it if `begin` returned true.

    `begin` takes nothing for a wait for peers, and the waiting stream for a wait for a stream.
    """

    def __init__(self, begin: Callable[..., bool], end: Callable[[], object]) -> None:
        self._begin, self._end = begin, end
        self._thread = 0
        self._batch_is_synchronous = False
        self._watching = False
        self._wrappers: dict[tuple[Any, str], tuple[Any, Any]] = {}

    def watch(self) -> None:
        """Call on the thread that runs the step."""
        self._thread = threading.get_ident()
        if self._watching:
            return
        self._watching = True
        self._patch(torch.cuda.Event, "wait", self._joins)
        # It outlasts the compute stream's own work only by waiting for NCCL's streams.
        self._patch(torch.cuda, "synchronize", self._waits)
        if dist.is_available():
            self._patch(dist.Work, "wait", self._waits)
            self._patch(dist.ProcessGroup, "_start_coalescing", self._starts_batch)
            self._patch(dist.ProcessGroup, "_end_coalescing", self._ends_batch)
            for names in METHODS.values():
                for name in names.split():
                    self._patch(dist.ProcessGroup, name, self._issues)

    def unwatch(self) -> None:
        if not self._watching:
            return
        self._watching = False
        for (owner, name), (original, wrapper) in self._wrappers.items():
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

    def _patch(self, owner: Any, name: str, begins: Condition) -> None:
        if (original := vars(owner).get(name)) is None:
            return
        wrapped, wrapper = self._wrappers.get((owner, name), (None, None))
        if wrapped is not original:
            wrapper = self._wrap(getattr(owner, name), name, begins)
            self._wrappers[owner, name] = original, wrapper
        setattr(owner, name, wrapper)

    def _wrap(self, original: Callable[..., Any], name: str, begins: Condition) -> Any:
        # pybind11 looks for a method's object in the frame's first variable.
        def call(owner: Any = None, /, *args: Any, **kwargs: Any) -> Any:
            args = args if owner is None else (owner, *args)
            if not (self._in_step() and begins(args, kwargs)):
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                self._end()

        return torch._disable_dynamo(functools.wraps(original)(as_method(call, name)))

    def _in_step(self) -> bool:
        """A GPU's backward pass has its own thread. A loader's or a saver's holds nothing up."""
        return threading.get_ident() == self._thread or torch._C._current_graph_task_id() >= 0

    def _waits(self, *_: Any) -> bool:
        return self._begin()

    def _joins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        stream = args[1] if len(args) > 1 else kwargs.get("stream")
        return self._begin(torch.cuda.current_stream() if stream is None else stream)

    def _issues(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """From PyTorch 2.8, a synchronous collective runs on the caller's stream, with no `wait`.

        An event beside an asynchronous one could undo its overlap with computing.
        """
        if getattr(kwargs.get("opts", args[-1]), "asyncOp", True):
            return False
        self._batch_is_synchronous = True
        return self._begin()

    def _starts_batch(self, *_: Any) -> bool:
        self._batch_is_synchronous = False
        return False

    def _ends_batch(self, *_: Any) -> bool:
        """Coalesced calls are launched only now."""
        return self._batch_is_synchronous and self._begin()
