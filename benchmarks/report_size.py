"""Measure the report's size, memory and time for a long run of a large job.

    python -m benchmarks.report_size [FOLDER]

The runs are simulated: 1,024 ranks, and in every 1,000 steps a slow rank, two changes of plan and
two crashes with long logs. FOLDER keeps them, with their reports.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from failslow.topology.layout import Topology
from tests.history.runs import MadeUpRun, slow_spell

STEPS = 100_000
MAX_MEGABYTES = 5
MAX_MEMORY_RATIO = 2
LONE_RANK = 777
LINES = [f'  File "/opt/megatron/core/layers.py", line {n}, in <forward> ' * 3 for n in range(40)]


def simulate(logdir, steps):
    with MadeUpRun(logdir, Topology(8, 8, 16), 8, noise=0.02) as run:
        run.start(120)
        for number in range(steps // 1000):
            run.steps(300, 1000)
            slow_spell(run, number % 3 * 40, 20, 80)
            for _ in range(2):
                run.steps(50, 1000)
                run.crash(number * 8 % 1024, run.step - 20, 30, lines=LINES)
            # No event names this rank, so only the heat map can show it.
            run.slow = {LONE_RANK: 2.5} if number == steps // 2000 else {}
            run.steps(1000 - run.step % 1000, 1000)
            run.slow = {}
        run.finish()
    return run.folder


def measure(logdir, steps):
    """The page, and the peak megabytes of the command that wrote it."""
    folder = simulate(logdir / str(steps), steps)
    command = [Path(sys.executable).with_name("failslow"), "report", folder]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"failslow report ended with wait status {status}")
    page, megabytes = (folder / "report.html").read_bytes(), usage.ru_maxrss * 1024 / 1e6
    print(
        f"{steps:7,} steps: page {len(page) / 1e6:.2f} MB, {megabytes:.0f} MB peak, "
        f"{usage.ru_utime + usage.ru_stime:.1f} CPU s"
    )
    return page, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    kept = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as temporary:
        _, small = measure(kept or Path(temporary), STEPS // 10)
        page, large = measure(kept or Path(temporary), STEPS)
    band = re.search(rf'aria-label="rank {LONE_RANK}">(.*?)</svg>', page.decode())
    visible = bool(band and re.search("heat-[34]", band[1]))
    print(f"Page: {len(page) / 1e6:.2f} MB (target: under {MAX_MEGABYTES})")
    print(f"Memory for 10 times the steps: {large / small:.2f}x (target: {MAX_MEMORY_RATIO}x)")
    print(f"The lone slow rank has a red band of its own: {visible} (target: True)")
    met = len(page) < MAX_MEGABYTES * 1e6 and large / small <= MAX_MEMORY_RATIO and visible
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
