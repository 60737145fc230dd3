"""Make Gloo end a stop as NCCL can. TEST_LATE_COLLECTIVE says how rank 1's last collective fares.

stranded   It never completes if rank 0 leaves within a second of its own end of it.
after      It completes only once rank 0 has left.
killed     It completes, and then the rank is killed before it can say that it has stopped.
"""

import os
import signal
import sys
import time
from pathlib import Path


def is_there(pid_file):
    return Path("/proc", pid_file.read_text()).exists()


def arm():
    if "megatron_patches.adapters.bundled.trainer" not in sys.modules:
        return
    from megatron_patches.state import keeper

    how, pid_file = os.environ["TEST_LATE_COLLECTIVE"], Path("rank0.pid")
    gather = keeper.gather_json

    def late_gather(value):
        """A hand-over ends with each rank's word on how its write went."""
        is_last = isinstance(value, str)
        if is_last and os.environ["RANK"] == "0":
            pid_file.write_text(str(os.getpid()))
        result = gather(value)
        if is_last and os.environ["RANK"] == "1":
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(1)
            while is_there(pid_file) == (how == "after"):
                time.sleep(0.05)
        return result

    keeper.gather_json = late_gather


os.register_at_fork(after_in_child=arm)
