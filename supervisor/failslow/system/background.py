"""Do file work in order, without ever waiting for the disk."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

Result = TypeVar("Result")


class Background:
    """Unlike a ThreadPoolExecutor's, its thread does not keep the process from exiting."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    @property
    def backlog(self) -> int:
        return self._jobs.qsize()

    def submit(self, job: Callable[[], Result], patience: float = 0) -> Future[Result]:
        """It waits up to `patience` seconds for the job to be done."""
        future: Future[Result] = Future()
        self._jobs.put((job, future))
        if patience:
            wait([future], patience)
        return future

    def flush(self, seconds: float) -> bool:
        """False if the work so far is still not done after this long."""
        return self.submit(lambda: None, seconds).done()

    def _work(self) -> None:
        while True:
            # In a function, so that an idle thread keeps nothing of its last job.
            _run(*self._jobs.get())


def _run(job: Callable[[], Result], future: Future[Result]) -> None:
    try:
        future.set_result(job())
    except Exception as error:
        future.set_exception(error)
