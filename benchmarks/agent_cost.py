"""The memory and CPU of an agent with 8 ranks, before and after 100 restarts.

The figures add up the agent and its guardian. The job is paced to about one step a second.
"""

import re
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import PACED, Targets, median_ms, running
from failslow.protocol.requests import Request

RESTARTS, SECONDS = 100, 20
MAX_MEGABYTES, MAX_CORE_SHARE, MAX_GROWTH = 80, 0.01, 1.05


def cpu_seconds(process):
    """In nanoseconds' resolution, which the usual counters lack."""
    return time.clock_gettime((~process.pid << 3) | 2)


def measure(job, processes):
    job.advance(2)
    used, began = sum(map(cpu_seconds, processes)), time.monotonic()
    time.sleep(SECONDS)
    share = (sum(map(cpu_seconds, processes)) - used) / (time.monotonic() - began)
    megabytes = sum(process.memory_info().rss for process in processes) / 1e6
    return megabytes, share, sum(process.num_fds() for process in processes)


def peak_under_flood():
    """The agent's megabytes while a script writes a gigabyte as fast as it can."""
    flood = "import sys, time\nfor _ in range(10**4): sys.stdout.write('a line\\n' * 15000)\n"
    flood += "open('flooded', 'w'); time.sleep(600)"
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        script.write(flood)
        script.flush()
        quiet = ("sh", "-c", 'exec "$@" >/dev/null', "-")
        with running("--", script.name, prefix=quiet) as job:
            job.wait_for((job.folder / "flooded").exists, "the flood's end")
            status = Path(f"/proc/{job.descendant('failslow-run').pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


def main():
    flooded = peak_under_flood()
    topology = (
        "--tp",
        2,
        "--pp",
        2,
        "--nproc-per-node",
        8,
        "--layers",
        2,
        "--global-batch-size",
        4,
    )
    with (
        running(*PACED, *topology, "--pace-ms", 100, "--mitigate", "off") as job,
        Targets() as targets,
    ):
        job.wait_running()
        processes = [psutil.Process(job.process.pid), job.descendant("failslow-run")]
        before = measure(job, processes)
        for _ in range(RESTARTS):
            job.client().ask(Request(action="restart"))
        after = measure(job, processes)
        print(f"A step takes {median_ms(job.steps()):.0f} ms")
        for when, (megabytes, share, files) in (
            ("at first", before),
            (f"after {RESTARTS} restarts", after),
        ):
            met = megabytes <= MAX_MEGABYTES and share <= MAX_CORE_SHARE
            words = f"{when}: {megabytes:.1f} MB, {share:.2%} of a core, {files} open files"
            targets.check(met, f"{words} (at most {MAX_MEGABYTES} MB and {MAX_CORE_SHARE:.0%})")
        words = f"the agent's peak under a flood of output: {flooded:.1f} MB"
        targets.check(flooded <= MAX_MEGABYTES, f"{words} (at most {MAX_MEGABYTES})")
        flat = after[0] <= MAX_GROWTH * before[0] and after[2] <= before[2]
        targets.check(flat, f"memory grew {after[0] / before[0]:.3f} times (at most {MAX_GROWTH})")


if __name__ == "__main__":
    main()
