"""Keep data loaders alive through a scheduler's SIGTERM, which reaches every process of a job.

PyTorch ends the rank when one of its loader's processes dies, and the last save would be lost.
"""

import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader


def shield(loaders: Any) -> None:
    """Takes a loader or nested lists of them, before they have started."""
    if isinstance(loaders, list | tuple):
        for loader in loaders:
            shield(loader)
    elif isinstance(loaders, DataLoader):
        loaders.worker_init_fn = functools.partial(_begin, loaders.worker_init_fn)


def _begin(own: Callable[[int], None] | None, worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()
    if own:
        own(worker)


def _obey_only(rank: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank:
        pass
    os._exit(0)
