"""This supervisor's private folder in shared memory, which must never outlive it.

The guardian and the agent remove it for each other. If both are killed, a janitor outside their
tree does. If that is killed too, as with a whole cgroup, the user's next supervisor here does.
"""

import contextlib
import fcntl
import os
import re
import shutil
import socket
import stat
import subprocess
from pathlib import Path

from failslow.errors import UserError
from failslow.storage.files import require_writable

_PREFIX = "failslow-"
_OWN_NAME = re.compile(rf"{_PREFIX}[0-9a-f]{{12}}")
_MARKER = "supervisor.lock"
_MIN_ROOM_BYTES = 1 << 20
# It waits for a line or for the end of its input. Dying workers may still add files, so it retries.
_JANITOR = (
    "trap '' HUP INT QUIT TERM USR1 USR2; exec 3<&0; "
    '(read -r _ <&3; for _ in 1 2 3 4 5; do rm -rf -- "$FOLDER" && break; sleep 1; done) &'
)


def path_of(parent: Path, agent_id: str) -> Path:
    return parent.absolute() / f"{_PREFIX}{agent_id}"


def start_janitor(folder: Path) -> int:
    """Returns a socket. The folder is removed once no process holds that, or one writes a line.

    Call this before adopting orphans, so that the janitor is no descendant.
    """
    ours, theirs = socket.socketpair()
    path = os.pathsep.join([os.defpath, *os.get_exec_path()])
    with theirs, contextlib.suppress(OSError):
        subprocess.run(
            ["/bin/sh", "-c", _JANITOR],
            env={"PATH": path, "FOLDER": str(folder)},
            cwd="/",
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    return ours.detach()


def make_room(parent: Path) -> None:
    """Remove what this user's dead supervisors left, and refuse a place that cannot serve."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(folder)
    require_writable(parent, "--shm-dir")
    if shutil.disk_usage(parent).free < _MIN_ROOM_BYTES:
        raise UserError(f"{parent} is full. Make room, or choose another folder with --shm-dir.")


def create(folder: Path) -> None:
    """It stays locked for as long as this process lives."""
    # Until it is locked, another supervisor may take it for abandoned.
    while True:
        folder.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            marker = os.open(folder / _MARKER, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(marker, fcntl.LOCK_EX)
            if os.fstat(marker).st_nlink:
                return
            os.close(marker)


def _remove_if_abandoned(folder: Path) -> None:
    status, marker = folder.lstat(), folder / _MARKER
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        return
    # One that was killed while it made its folder, or removed it, has left no marker.
    looks_ours = _OWN_NAME.fullmatch(folder.name) and stat.S_IMODE(status.st_mode) & 0o777 == 0o700
    if looks_ours or marker.exists():
        with marker.open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
