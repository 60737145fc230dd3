"""Run seeded schedules against the real controller, on all cores: `python -m tests.simulator`."""

import argparse
import collections
import multiprocessing
import sys
import time

from tests.simulator.world import World


def try_seed(seed):
    """The exit codes of its starts, or else the rule that was broken."""
    try:
        return World(seed).run().exit_codes
    except Exception as error:
        return f"seed {seed}: {error!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, metavar="SEED", help="tell one schedule's story")
    options = parser.parse_args()
    if options.show is not None:
        world = World(options.show)
        try:
            return world.run()
        finally:
            print(*world.story, sep="\n")
    began, seeds = time.monotonic(), range(options.first, options.first + options.schedules)
    with multiprocessing.Pool() as pool:
        outcomes = pool.map(try_seed, seeds, chunksize=50)
    broken = [outcome for outcome in outcomes if isinstance(outcome, str)]
    codes = collections.Counter(
        code for each in outcomes if isinstance(each, list) for code in each
    )
    print(*broken[:20], sep="\n", end="\n" * bool(broken))
    print(f"{len(seeds)} schedules in {time.monotonic() - began:.0f} s; exit codes {dict(codes)}")
    print(f"{len(seeds) - len(broken)} passed, {len(broken)} failed")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
