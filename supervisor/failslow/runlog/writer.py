"""Append to a file or a terminal without ever waiting for it."""

import contextlib
import os
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path

_BACKLOG_BYTES = 4 << 20
_CLOSE_SECONDS = 5


class BackgroundWriter:
    """What a full, slow or hung destination cannot take is dropped.

    A file that passes `limit_bytes` is renamed to end in `.1`, replacing the one before.
    `first` runs in the background before anything is written.
    """

    def __init__(
        self,
        target: Path | int,
        limit_bytes: int | None = None,
        first: Callable[[], object] | None = None,
    ) -> None:
        self._target, self._limit_bytes = target, limit_bytes
        self._descriptor = target if isinstance(target, int) else None
        self._backlog = bytearray()
        self._changed = threading.Condition()
        self._closing = self._cut_off = False
        self.lost_bytes = 0
        self._busy_since: float | None = None
        self._thread = threading.Thread(
            target=self._drain, args=[first], name="writer", daemon=True
        )
        self._thread.start()

    @property
    def blocked_seconds(self) -> float:
        since = self._busy_since
        return time.monotonic() - since if since else 0.0

    def write(self, data: bytes) -> None:
        with self._changed:
            if len(self._backlog) < _BACKLOG_BYTES:
                self._backlog += data
                self._changed.notify()
            else:
                self.lost_bytes += len(data)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join(_CLOSE_SECONDS)

    def _drain(self, first: Callable[[], object] | None) -> None:
        if first:
            first()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closing)
                data, self._backlog = self._backlog, bytearray()
            if not data:
                break
            self._busy_since = time.monotonic()
            try:
                self._append(data)
            except OSError:
                self.lost_bytes += len(data)
                self._cut_off = True
            self._busy_since = None
        self._close_file()

    def _append(self, data: bytearray) -> None:
        if self._descriptor is None:
            self._descriptor = self._open()
        rest = memoryview(b"\n" + data if self._cut_off else data)
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
        self._cut_off = False
        if self._limit_bytes and os.fstat(self._descriptor).st_size > self._limit_bytes:
            self._close_file()
            os.replace(str(self._target), f"{self._target}.1")

    def _open(self) -> int:
        descriptor = os.open(str(self._target), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        # An earlier writer may have been killed in the middle of a line.
        size = os.fstat(descriptor).st_size
        self._cut_off = size > 0 and os.pread(descriptor, 1, size - 1) != b"\n"
        return descriptor

    def _close_file(self) -> None:
        if isinstance(self._target, Path) and self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
