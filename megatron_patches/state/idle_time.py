"""A CPU has no side stream, so a copy beside the passes would take their core from them."""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

Piece = TypeVar("Piece")

_LOOK_SECONDS = 0.005
_BUSY_SHARE = 0.2


class IdleTime:
    """That of the thread which makes it, as in a pipeline's bubbles.

    A lower priority would not do: a starved thread that holds Python's lock stops the trainer.
    """

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())

    def during(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        """For another thread. Holds each piece back while this one computes."""
        looked, used = time.monotonic(), time.clock_gettime(self._clock)
        for piece in pieces:
            while (passed := time.monotonic() - looked) >= _LOOK_SECONDS:
                before, looked, used = used, time.monotonic(), time.clock_gettime(self._clock)
                if used - before > _BUSY_SHARE * passed:
                    time.sleep(_LOOK_SECONDS)
            yield piece
