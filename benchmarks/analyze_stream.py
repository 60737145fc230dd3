"""Measure the memory and time that `failslow analyze` takes on a 1 GB log.

    python -m benchmarks.analyze_stream [DATA_FOLDER]

The log is piped in and never stored. It repeats the Megatron logs in DATA_FOLDER/logs; without a
folder it is one synthetic run with nothing but step lines, which costs the most for its size.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

COMMAND = [str(Path(sys.executable).with_name("failslow")), "analyze", "--json", "-"]
SMALL, LARGE = 10**8, 10**9
MAX_MEGABYTES = 200
MAX_COST_RATIO = 1.5
MARK = b"elapsed time per iteration"
LINE = (
    " [2026-01-01 00:00:00] iteration {0:8d}/99999999 | consumed samples: {1:12d} | elapsed time "
    "per iteration (ms): {2:.1f} | learning rate: 1.500000E-04 | global batch size:   512 | lm "
    "loss: 2.387695E+00 | loss scale: 1.0 | grad norm: 0.120 | number of skipped iterations:   0 "
    "| number of nan iterations:   0 |\n"
)


def synthetic_blocks():
    noise = random.Random(0)
    for start in itertools.count(1, 1000):
        usual_ms = 1500 if start % 50_000 == 25_001 else 1000
        steps = range(start, start + 1000)
        yield "".join(LINE.format(n, 512 * n, noise.gauss(usual_ms, 20)) for n in steps).encode()


def measure(blocks, size):
    """The reader's CPU seconds for each gigabyte, and its peak megabytes."""
    process = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    written = steps = 0
    with process.stdin as pipe:
        while written < size:
            block = next(blocks)
            written += pipe.write(block)
            steps += block.count(MARK)
    points = json.load(process.stdout)["points"]
    _, status, usage = os.wait4(process.pid, 0)
    if status or points != steps:
        sys.exit(f"analyze read {points} of {steps} steps, with wait status {status}")
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    print(
        f"{written / 1e6:5.0f} MB, {steps:9,} steps: {seconds:5.1f} CPU s, {megabytes:.0f} MB peak"
    )
    return seconds * 1e9 / written, megabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?")
    folder = parser.parse_args().folder
    logs = [path.read_bytes() for path in sorted(folder.glob("logs/*.log"))] if folder else []
    if folder and not logs:
        parser.error(f"{folder} has no logs/*.log")
    (small_cost, _), (large_cost, megabytes) = (
        measure(itertools.cycle(logs) if logs else synthetic_blocks(), size)
        for size in (SMALL, LARGE)
    )
    ratio = large_cost / small_cost
    print(f"peak memory at 1 GB: {megabytes:.0f} MB (target: under {MAX_MEGABYTES})")
    print(f"time per byte, 1 GB over 0.1 GB: {ratio:.2f} (target: at most {MAX_COST_RATIO})")
    return int(megabytes >= MAX_MEGABYTES or ratio > MAX_COST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
