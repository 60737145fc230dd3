"""Node 0's part: keep Redis and the controller running."""

import os
import sys
import time
from pathlib import Path

import structlog

from failslow.bus.password import PASSWORD_VARIABLE
from failslow.bus.server import RedisServer
from failslow.control.state_file import ControllerStart
from failslow.node.loop import EventLoop
from failslow.node.network import is_free
from failslow.node.workers.output import OutputPipe
from failslow.runlog.writer import BackgroundWriter
from failslow.storage.lease import Lease

log = structlog.get_logger()

_RETRY_SECONDS = 1.0
_MAX_EARLY_DEATHS = 5
_EARLY_SECONDS = 2.0


class _Service:
    def __init__(self, name: str) -> None:
        self.name = name
        self.running = False
        self.started_at = -_RETRY_SECONDS
        self.early_deaths = 0

    def due(self) -> bool:
        return not self.running and time.monotonic() - self.started_at >= _RETRY_SECONDS

    def began(self) -> None:
        self.running, self.started_at = True, time.monotonic()

    def died(self, code: int) -> None:
        self.running = False
        early = time.monotonic() - self.started_at < _EARLY_SECONDS and code > 0
        self.early_deaths = self.early_deaths + 1 if early else 0


class Services:
    def __init__(
        self, loop: EventLoop, server: RedisServer, start: ControllerStart, lease: Lease
    ) -> None:
        self._loop, self._server, self._start, self.lease = loop, server, start, lease
        self._redis, self._controller = _Service("Redis"), _Service("The controller")
        # Redis would stop answering if it had to wait for the log disk itself.
        self._redis_log = BackgroundWriter(start.log_folder / "redis.log")
        self._redis_log.write(b"\n")
        self.finished = False
        """The controller has seen the job to its end."""

    @property
    def broken(self) -> str | None:
        for service in (self._redis, self._controller):
            if service.early_deaths >= _MAX_EARLY_DEATHS:
                return f"{service.name} keeps failing; see {self._start.log_folder}"
        return None

    def tend(self) -> None:
        if self.finished or self.broken:
            return
        # The controller must never meet a Redis that someone else started on our port.
        if self._redis.due() and is_free(self._server.port):
            self._start_redis()
        if self._controller.due() and self._redis.running:
            self._start_controller()

    def _start_redis(self) -> None:
        reader, writer = os.pipe()
        # Through a pipe, the configuration is on no command line and in no file.
        os.write(writer, self._server.configuration().encode())
        os.close(writer)
        output = OutputPipe(self._loop, "redis", self._redis_log.write)
        self._redis.began()
        self._loop.spawn(
            [self._server.program, "-"],
            self._redis_died,
            {"LC_ALL": "C", **_library_path()},
            service=True,
            stdin=reader,
            stdout=output.writer,
            stderr=output.writer,
            cwd=self._start.memory_folder,
        )
        os.close(reader)
        os.close(output.writer)

    def _redis_died(self, code: int) -> None:
        self._redis.died(code)
        if not self.finished:
            log.warning("Redis has ended, and is being started again. Training goes on")

    def _start_controller(self) -> None:
        path: Path = self._start.memory_folder / "controller.json"
        if not path.exists():
            path.write_text(self._start.model_dump_json())
        self._controller.began()
        self._loop.spawn(
            [sys.executable, "-P", "-m", "failslow.control.controller_process", str(path)],
            self._controller_died,
            {**os.environ, PASSWORD_VARIABLE: self._server.password or ""},
            service=True,
        )

    def _controller_died(self, code: int) -> None:
        self._controller.died(code)
        self.finished = code == 0
        if code:
            log.warning("The controller has failed, and is being started again. Training goes on")


def _library_path() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
