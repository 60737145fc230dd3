"""The signals that ask a job to stop."""

import signal
from collections.abc import Iterable

WORKER_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
STOP_SIGNALS = (*WORKER_STOP_SIGNALS, signal.SIGHUP)


def outlive(numbers: Iterable[int]) -> None:
    """A scheduler signals every process of a job, and the agent decides what that means.

    Unlike SIG_IGN, a handler is not passed on to the programs that this one starts.
    """
    for number in numbers:
        signal.signal(number, lambda *_: None)
