"""Keep our threads off the GPU while any CUDA graph is captured.

PyTorch captures in the mode in which pinning or waiting, in any thread, spoils the graph. No step
number says when that is over: Megatron captures one for validation whenever that first comes.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from megatron_patches.patching.functions import require

_changed = threading.Condition()
_graphs: set[int] = set()
"""Those that are being captured, or are about to be."""
_workers: set[int] = set()


@contextlib.contextmanager
def outside_captures() -> Iterator[None]:
    """Waits for those that have begun. One that would begin waits for this."""
    thread = threading.get_ident()
    if thread in _workers:
        yield
        return
    with _changed:
        _changed.wait_for(lambda: not _graphs)
        _workers.add(thread)
    try:
        yield
    finally:
        with _changed:
            _workers.remove(thread)
            _changed.notify_all()


@functools.cache
def watch_captures() -> None:
    """Megatron, Transformer Engine and `torch.compile` all capture through this class."""
    kind = torch.cuda.CUDAGraph
    begin, end = require(kind, "capture_begin"), require(kind, "capture_end")

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with _changed:
                _graphs.add(id(graph))
                _changed.wait_for(lambda: not _workers)
            return begin(graph, *args, **kwargs)
        except BaseException:
            _note_end(graph)
            raise

    @functools.wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            _note_end(graph)

    kind.capture_begin, kind.capture_end = capture_begin, capture_end


def _note_end(graph: Any) -> None:
    with _changed:
        _graphs.discard(id(graph))
        _changed.notify_all()
