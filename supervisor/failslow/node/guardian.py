"""Leave nothing behind, even after SIGKILL.

`failslow-run` splits in two. The process that was started becomes the guardian: it passes signals
on, reaps like an init, and clears up after the agent. The agent does the same for the guardian.
This file also runs alone under `python -I -S`, to keep the guardian small, so it imports only from
the standard library.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Collection, Container


def descendants(spared: Container[int] = ()) -> list[int]:
    """This process's descendants, zombies too, without the `spared` and their own."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += (child for child in children.get(pid, ()) if child not in spared)
    return found[1:]


def kill_descendants(spared: Container[int] = ()) -> bool:
    """True if there were any. Call again until there are none, as they may fork meanwhile."""
    found = descendants(spared)
    for pid in found:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    return bool(found)


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended; minus the signal for one that was killed."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
            # LLVM's and Intel's OpenMP remove this file only when a process exits normally.
            with contextlib.suppress(OSError):
                os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{ended[0]}_{os.getuid()}")
    return codes


def clear_up(memory_folder: str, seconds: float = 60) -> None:
    """A process stuck in a driver may never die, so the wait has a limit."""
    deadline = time.monotonic() + seconds
    while kill_descendants() and time.monotonic() < deadline:
        time.sleep(0.005)
        reap()
    shutil.rmtree(memory_folder, ignore_errors=True)


def dismiss(janitor: int, seconds: float = 5) -> None:
    """Its socket closes when it has gone."""
    with contextlib.suppress(OSError):
        os.write(janitor, b"\n")
        select.select([janitor], [], [], seconds)


def guard(agent: int, memory_folder: str, janitor: int, watched: Collection[int]) -> int:
    """The `watched` signals, SIGCHLD among them, must have been blocked since before the fork."""
    while (code := reap().get(agent)) is None:
        number = signal.sigwait(watched)
        if number != signal.SIGCHLD:
            os.kill(agent, number)
    clear_up(memory_folder)
    dismiss(janitor)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(guard(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), [*map(int, sys.argv[4:])]))
