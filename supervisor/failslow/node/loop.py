"""The agent's one thread of control: sockets, pipes, signals and children."""

import contextlib
import os
import sched
import selectors
import signal
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from failslow.node import guardian
from failslow.system import linux


class EventLoop:
    def __init__(self, signals: Iterable[int]) -> None:
        self._selector = selectors.DefaultSelector()
        self._exit_handlers: dict[int, Callable[[int], None]] = {}
        self._timers = sched.scheduler()
        self.services: set[int] = set()
        """Children that outlive a generation."""
        self.signals: list[int] = []
        self._wake_reader, self._wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._wake_reader, lambda: os.read(self._wake_reader, 4096))
        signal.set_wakeup_fd(self._wake_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in signals:
            signal.signal(number, lambda number, _: self.signals.append(number))

    def watch(self, source: Any, on_readable: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def unwatch(self, source: Any) -> None:
        self._selector.unregister(source)

    def wake(self) -> None:
        """May be called from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_writer, b"\0")

    def spawn(
        self,
        command: Sequence[str],
        on_exit: Callable[[int], None],
        env: Mapping[str, str],
        service: bool = False,
        **files: Any,
    ) -> int:
        """Start a child in its own session, which dies with this process."""
        parent = os.getpid()
        files.setdefault("stdin", subprocess.DEVNULL)
        child = subprocess.Popen(
            command,
            env=env,
            start_new_session=True,
            preexec_fn=lambda: linux.die_with_parent(parent),
            **files,
        )
        # `turn` reaps all children, so Popen must never try.
        child.returncode = 0
        self.on_exit(child.pid, on_exit)
        if service:
            self.services.add(child.pid)
        return child.pid

    def on_exit(self, pid: int, handler: Callable[[int], None]) -> None:
        self._exit_handlers[pid] = handler

    def signal_child(self, pid: int, number: int) -> None:
        """A child's id is safe to use until it has been reaped."""
        if pid in self._exit_handlers:
            os.kill(pid, number)

    def call_later(self, seconds: float, handler: Callable[[], object]) -> None:
        self._timers.enter(seconds, 0, handler)

    def turn(self, seconds: float) -> None:
        """Wait up to this long for something to happen, and handle it."""
        next_timer = self._timers.run(blocking=False)
        for key, _ in self._selector.select(min(seconds, next_timer or seconds)):
            if self._selector.get_map().get(key.fd) is key:
                key.data()
        for pid, code in guardian.reap().items():
            self.services.discard(pid)
            if handler := self._exit_handlers.pop(pid, None):
                handler(code)
