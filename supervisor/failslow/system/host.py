"""What the kernel says about this host's memory and this thread's share of the CPU."""

import contextlib
import functools
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The files with a limit and its use, and the line of memory.stat that counts droppable cache.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_NO_LIMIT = 1 << 60


def limiting_cgroups(root: Path, membership: str) -> list[tuple[Path, tuple[str, str, str]]]:
    """The cgroups with a memory limit, from this process's own up to the root."""
    found = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        base, files = (root / "memory", _CGROUP_V1) if controllers else (root, _CGROUP_V2)
        own = Path(path.lstrip("/"))
        for folder in (base / part for part in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):
                if int((folder / files[0]).read_text()) < _NO_LIMIT:
                    found.append((folder, files))
    return found


def cgroup_room(folder: Path, files: tuple[str, str, str]) -> int:
    limit, used = (int((folder / name).read_text()) for name in files[:2])
    statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    return limit - used + int(statistics.get(files[2], 0))


@functools.cache
def _own_cgroups() -> list[tuple[Path, tuple[str, str, str]]]:
    try:
        return limiting_cgroups(_CGROUP_ROOT, Path("/proc/self/cgroup").read_text())
    except OSError:
        return []


def memory_room() -> int:
    """Bytes that can still be used before the host or a cgroup runs out."""
    room = psutil.virtual_memory().available
    for folder, files in _own_cgroups():
        with contextlib.suppress(OSError, ValueError):
            room = min(room, cgroup_room(folder, files))
    return max(0, room)


def run_queue_ns() -> int:
    """How long this thread has been ready to run without a core, in all. 0 where not counted."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(100).split()[1])
    except OSError:
        return 0
