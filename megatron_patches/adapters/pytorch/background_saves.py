"""Saves that a script leaves to other threads, which must end before its rank says it is done."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


class BackgroundSaves:
    """`saving` tells whether work that begins now is part of a save."""

    def __init__(self, saving: Callable[[], bool]) -> None:
        self._saving, self._owner = saving, threading.current_thread()
        self._futures: list[concurrent.futures.Future[Any]] = []
        self._threads: list[threading.Thread] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            self._noting(concurrent.futures.ThreadPoolExecutor, "submit", self._submitted),
            self._noting(concurrent.futures.ProcessPoolExecutor, "submit", self._submitted),
            self._noting(threading.Thread, "start", self._started),
        ):
            yield

    def wait(self) -> None:
        """Raises the error of a last save that failed."""
        for thread in self._threads:
            thread.join()
        for future in self._futures:
            if not future.cancelled():
                future.result()

    def _submitted(self, _: Any, future: concurrent.futures.Future[Any]) -> None:
        self._futures = [*(each for each in self._futures if not each.done()), future]

    def _started(self, thread: threading.Thread, _: None) -> None:
        # An executor's threads wait for more work, and Python would not wait for a daemon either.
        module = getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__)
        if not thread.daemon and not str(module).startswith("concurrent.futures"):
            self._threads = [*(each for each in self._threads if each.is_alive()), thread]

    @contextlib.contextmanager
    def _noting(self, kind: type, name: str, note: Callable[[Any, Any], None]) -> Iterator[None]:
        original = getattr(kind, name)

        @functools.wraps(original)
        def noted(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = original(instance, *args, **kwargs)
            if threading.current_thread() is self._owner and self._saving():
                note(instance, result)
            return result

        setattr(kind, name, noted)
        try:
            yield
        finally:
            if getattr(kind, name) is noted:
                setattr(kind, name, original)
