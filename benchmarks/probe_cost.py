"""What watching communication costs: the NCCL probe, the Gloo wrappers, and the agent's reading.

Every figure is CPU time. No GPU is used: the probe wraps an NCCL that does nothing.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from failslow.probe.format import Op
from failslow.probe.monitor import CallMonitor
from failslow.probe.writer import RingWriter
from megatron_patches.profiling import gloo_probe
from tests.probe import native

FLOOR_RATIO = 1.5
AGENT_PERCENT = 1.0
RANKS, CALLS_PER_STEP, STEPS = 8, 1000, 40


def nccl_ns(folder: Path) -> dict[str, float]:
    env = os.environ | native.probe_env(folder) | {"RANK": "0"}
    output = subprocess.check_output([native.build("cost") / "tests/cost"], env=env, text=True)
    return {name: float(value) for name, value in map(str.split, output.splitlines())}


def gloo_us(folder: Path) -> tuple[float, float]:
    """The calling thread's time for a small all-reduce between two ranks: bare, and wrapped."""
    os.environ.update(NCCLPROBE_RING_DIR=str(folder), GLOO_SOCKET_IFNAME="lo")
    child = os.fork()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(not child), world_size=2)
    group, tensors = dist.group.WORLD, [torch.zeros(1)]
    bare = dist.ProcessGroup.allreduce, dist.Work.wait
    gloo_probe.install()
    wrapped = dist.ProcessGroup.allreduce, dist.Work.wait

    def measure(issue: Callable, wait: Callable) -> float:
        start = time.thread_time()
        for _ in range(100):
            wait(issue(group, tensors))
        return (time.thread_time() - start) * 1e4

    rounds = [(measure(*bare), measure(*wrapped)) for _ in range(21)]
    dist.destroy_process_group()
    if not child:
        os._exit(0)
    os.waitpid(child, 0)
    bare_us, wrapped_us = map(statistics.median, zip(*rounds, strict=True))
    return bare_us, wrapped_us


def agent_percent(folder: Path, infer: bool) -> float:
    """The share of a core that reading takes, with one-second steps and two polls in each."""
    rings = [RingWriter(folder, rank) for rank in range(RANKS)]
    monitor = CallMonitor(folder)
    spent, calls = 0.0, 0
    for poll in range(2 * STEPS):
        for number in range(poll * CALLS_PER_STEP // 2, (poll + 1) * CALLS_PER_STEP // 2):
            closes = number % CALLS_PER_STEP == CALLS_PER_STEP - 1
            end_ns = number * 10**9 // CALLS_PER_STEP
            communicator, nbytes = (9, 4) if closes else (1 + number % 4, 1 << 20)
            for ring in rings:
                ring.push(communicator, number, nbytes, end_ns, end_ns, 1, -1, Op.ALL_REDUCE)
        start = time.thread_time()
        monitor.calls_seen()
        monitor.new_memberships()
        if infer:
            rows = [step.traffic for step in monitor.inferred_steps()]
        else:
            rows = [monitor.take(rank, end_ns) for rank in range(RANKS) if poll % 2]
        spent += time.thread_time() - start
        calls += sum(int(each["calls"].sum()) for each in rows)
    if calls < RANKS * CALLS_PER_STEP * (STEPS - 1):
        sys.exit(f"the monitor reported only {calls} calls")
    return spent / STEPS * 100


def main() -> int:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        folders = [Path(tempfile.mkdtemp(dir=root)) for _ in range(4)]
        nccl = nccl_ns(folders[0])
        shares = {
            "with hooks": agent_percent(folders[1], infer=False),
            "inferring steps": agent_percent(folders[2], infer=True),
        }
        bare_us, wrapped_us = gloo_us(folders[3])

    print(f"NCCL call: bare {nccl['bare']:.0f} ns, floor {nccl['floor']:.0f} ns")
    met = []
    for name in ("all_reduce", "send"):
        ratio = nccl[name] / nccl["floor"]
        met.append(ratio <= FLOOR_RATIO)
        print(f"  probe, {name}: {nccl[name]:.0f} ns, {ratio:.2f} x floor (target {FLOOR_RATIO})")
    print(f"Reading {RANKS} ranks, {CALLS_PER_STEP} calls each in a one-second step")
    for name, share in shares.items():
        met.append(share <= AGENT_PERCENT)
        print(f"  {name}: {share:.2f}% of a core (target {AGENT_PERCENT}%)")
    print(f"Gloo all-reduce and wait: bare {bare_us:.0f} us, wrapped {wrapped_us:.0f} us")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
