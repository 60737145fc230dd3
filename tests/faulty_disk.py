"""A real file system, mounted through FUSE, that fails as disks and file servers do."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.harness import wait_until

_WRITING = {
    "write",
    "create",
    "mkdir",
    "rmdir",
    "unlink",
    "rename",
    "symlink",
    "truncate",
    "utimens",
}
_STAT = ("st_atime", "st_ctime", "st_mtime", "st_gid", "st_mode", "st_nlink", "st_size", "st_uid")


def can_mount():
    return bool(shutil.which("fusermount3")) and os.access("/dev/fuse", os.W_OK)


class FaultyDisk:
    """Use it in a `with`. Jobs use `path`; `backing` holds the same files and never fails."""

    def __init__(self, folder):
        self.path, self.backing, self._mode = (folder / n for n in ("disk", "backing", "mode"))
        self.path.mkdir(parents=True)
        self.backing.mkdir()
        self.set("")
        command = [sys.executable, "-m", __name__, self.backing, self.path, self._mode]
        self._server = subprocess.Popen(command, cwd=Path(__file__).parents[1])
        wait_until(lambda: self.path.is_mount() or self._server.poll() is not None, "the mount")
        assert self.path.is_mount()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.set("")
        subprocess.run(["fusermount3", "-uz", self.path], capture_output=True)
        self._server.kill()
        self._server.wait()

    def set(self, mode):
        """`read-only`, `unreadable`, `missing` or `blocked`, then maybe a word of the paths."""
        draft = self._mode.with_suffix(f".{threading.get_ident()}")
        draft.write_text(mode)
        draft.replace(self._mode)

    @contextlib.contextmanager
    def being(self, mode):
        self.set(mode)
        try:
            yield
        finally:
            self.set("")


def serve(backing, mount, mode_file):
    import mfusepy

    def strike(operation, path, flags=0):
        while True:
            kind, _, name = Path(mode_file).read_text().partition(" ")
            if kind != "blocked" or name not in path:
                break
            time.sleep(0.05)
        if kind == "missing" and name in path:
            raise OSError(errno.ENOENT, "")
        writes = operation in _WRITING or flags & (os.O_WRONLY | os.O_RDWR)
        if writes and kind == "read-only" and name in path:
            raise OSError(errno.EROFS, "")
        if operation == "open" and not writes and kind == "unreadable" and name in path:
            raise OSError(errno.EIO, "")

    def status(path, fh=None):
        found = os.lstat(path)
        return {name: int(getattr(found, name)) for name in _STAT}

    def room(path):
        found = os.statvfs(path)
        return {name: getattr(found, name) for name in dir(found) if name.startswith("f_")}

    calls = {
        "getattr": status,
        "statfs": room,
        "readdir": lambda path, fh: [".", "..", *os.listdir(path)],
        "readlink": os.readlink,
        "mkdir": os.mkdir,
        "rmdir": os.rmdir,
        "unlink": os.unlink,
        "chmod": os.chmod,
        "utimens": lambda path, times=None: os.utime(path),
        "rename": lambda path, new: os.rename(path, backing + new),
        "symlink": lambda path, target: os.symlink(target, path),
        "truncate": lambda path, size, fh=None: os.truncate(path, size),
        "open": lambda path, flags: os.open(path, flags),
        "create": lambda path, mode, flags=0: os.open(path, os.O_RDWR | os.O_CREAT, mode),
        "read": lambda path, size, offset, fh: os.pread(fh, size, offset),
        "write": lambda path, data, offset, fh: os.pwrite(fh, data, offset),
        "release": lambda path, fh: os.close(fh),
    }

    def operation(name, call):
        def run(self, path, *arguments):
            strike(name, path or "", arguments[0] if name == "open" else 0)
            return call(backing + (path or ""), *arguments) or (0 if name != "read" else b"")

        return run

    members = {name: operation(name, call) for name, call in calls.items()} | {"use_ns": True}
    operations = type("Passthrough", (mfusepy.Operations,), members)()
    uncached = {"attr_timeout": 0, "entry_timeout": 0}
    mfusepy.FUSE(operations, mount, foreground=True, **uncached)


if __name__ == "__main__":
    serve(*sys.argv[1:])
