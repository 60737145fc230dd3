"""This supervisor's private folder in shared memory."""

import contextlib
import fcntl
import os
import shutil
import time
from pathlib import Path

from failslow.errors import UserError
from failslow.storage.files import require_writable

_PREFIX = "failslow-"
_MARKER = "supervisor.lock"
_MIN_ROOM_BYTES = 1 << 20
# A folder this new may belong to a supervisor that has not locked it yet.
_YOUNG_SECONDS = 10


def create(parent: Path, agent_id: str) -> Path:
    """It stays locked for as long as this process lives."""
    require_writable(parent, "--shm-dir")
    _remove_abandoned(parent)
    if shutil.disk_usage(parent).free < _MIN_ROOM_BYTES:
        raise UserError(f"{parent} is full. Make room, or choose another folder with --shm-dir.")
    folder = parent.absolute() / f"{_PREFIX}{agent_id}"
    folder.mkdir(mode=0o700)
    fcntl.flock(os.open(folder / _MARKER, os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
    return folder


def _remove_abandoned(parent: Path) -> None:
    """Left by a supervisor of this user's whose every process was killed at once."""
    for marker in parent.glob(f"{_PREFIX}*/{_MARKER}"):
        with contextlib.suppress(OSError), marker.open("r+") as file:
            status = marker.stat()
            if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _YOUNG_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(marker.parent)
