"""The process controls that Python's standard library lacks."""

import ctypes
import os
import signal
import time

_SET_PARENT_DEATH_SIGNAL, _SET_NAME, _SET_CHILD_SUBREAPER = 1, 15, 36
_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Descendants whose parent dies become this process's children, so none can slip away."""
    _libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, int(number), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def await_adoption(adopter: int, seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while os.getppid() != adopter and time.monotonic() < deadline:
        time.sleep(0.001)


def set_process_name(name: str) -> None:
    _libc.prctl(_SET_NAME, name.encode(), 0, 0, 0)
