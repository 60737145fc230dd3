"""Read a child's output, and pass it on in whole lines, each with a tag."""

import collections
import os
from collections.abc import Callable

from failslow.node.loop import Loop

_LONGEST_LINE = 1 << 16
_TAIL_LINES = 30
_TAIL_LINE_BYTES = 400


class OutputPipe:
    def __init__(self, loop: Loop, tag: str, sink: Callable[[bytes], None]) -> None:
        self._loop, self._tag, self._sink = loop, f"[{tag}] ".encode(), sink
        self._reader, self.writer = os.pipe()
        """Give `writer` to the child, and then close it."""
        os.set_blocking(self._reader, False)
        self._partial = b""
        self._tail: collections.deque[bytes] = collections.deque(maxlen=_TAIL_LINES)
        self._open = True
        loop.watch(self._reader, self._read)

    def tail(self) -> tuple[str, ...]:
        self._catch_up()
        lines = (*self._tail, self._partial[:_TAIL_LINE_BYTES])
        return tuple(line.decode(errors="replace") for line in lines if line.strip())

    def close(self) -> None:
        self._catch_up()
        self._end()

    def _catch_up(self) -> None:
        # Bounded, as a descendant may still be writing.
        for _ in range(32):
            if not (self._open and self._read()):
                break

    def _read(self) -> bool:
        try:
            data = os.read(self._reader, _LONGEST_LINE)
        except BlockingIOError:
            return False
        if not data:
            self._end()
            return False
        whole, newline, self._partial = (self._partial + data).rpartition(b"\n")
        if newline:
            self._pass_on(whole)
        if len(self._partial) >= _LONGEST_LINE:
            self._pass_on(self._partial)
            self._partial = b""
        return True

    def _pass_on(self, lines: bytes) -> None:
        self._sink(self._tag + lines.replace(b"\n", b"\n" + self._tag) + b"\n")
        last = lines.rsplit(b"\n", _TAIL_LINES)[-_TAIL_LINES:]
        self._tail.extend(line[:_TAIL_LINE_BYTES] for line in last)

    def _end(self) -> None:
        if self._open:
            self._open = False
            if self._partial:
                self._pass_on(self._partial)
            self._partial = b""
            self._loop.unwatch(self._reader)
            os.close(self._reader)
