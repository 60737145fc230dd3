"""What a supervisor prints: plain lines, and on a terminal a progress line below them."""

import datetime
import os
import sys
from collections.abc import MutableMapping
from typing import Any

import structlog

from failslow.runlog.writer import BackgroundWriter

_CLEAR_LINE = "\r\x1b[K"


def _render(_: Any, level: str, entry: MutableMapping[str, Any]) -> str:
    label = "" if level == "info" else f"{level.upper()}: "
    return f"{datetime.datetime.now():%H:%M:%S} failslow: {label}{entry['event']}"


class Console:
    """Becomes structlog's destination. A stalled terminal or pipe cannot hold up the job."""

    def __init__(self) -> None:
        self._output = BackgroundWriter(sys.stdout.fileno())
        self._errors = BackgroundWriter(sys.stderr.fileno())
        self.is_terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
        self._prefix = _CLEAR_LINE if self.is_terminal else ""
        self._progress = ""
        structlog.configure(processors=[_render], logger_factory=lambda *_: self)

    def info(self, line: str) -> None:
        self.echo(f"{self._prefix}{line}\n{self._progress}".encode(errors="replace"))

    warning = info

    def error(self, line: str) -> None:
        prefix = self._prefix if sys.stderr.isatty() else ""
        self._errors.write(f"{prefix}{line}\n".encode(errors="replace"))

    def echo(self, data: bytes) -> None:
        self._output.write(data)

    def show_progress(self, line: str) -> None:
        self._progress = line
        self.echo(f"{self._prefix}{line}".encode())

    def close(self) -> None:
        self.show_progress("")
        self._output.close()
        self._errors.close()
