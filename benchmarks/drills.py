"""Seeded drills on paced jobs: how often are the cause and the ranks right? Emulated.

A drill counts as right if its fault is named, and nothing else is named while it lasts.
"""

import argparse
import random
import statistics

from benchmarks.common import LAYOUTS, PACED, Targets, four_ranks, inject, median_ms, running
from failslow.topology.layout import Topology

SEVERITIES = (1.2, 1.2, 1.5, 2, 3)
LINK_SHARE = 0.3
HEALTHY_STEPS, STEPS_BETWEEN, MAX_STEPS = 20, 6, 40
LAYERS, MICRO_BATCHES, HIDDEN, SEQUENCE, VOCABULARY = 4, 4, 32, 8, 256
MIN_RIGHT = 0.99


def links(topology, layers=LAYERS, micro_batches=MICRO_BATCHES):
    """The pairs of ranks that exchange data, each with roughly its bytes in a step."""
    activations = SEQUENCE * HIDDEN * 4 * micro_batches // topology.dp
    found = {}
    for rank in range(topology.world_size):
        stage, replica, shard = (
            topology.stage_of(rank),
            topology.replica_of(rank),
            topology.shard_of(rank),
        )
        weights = 12 * HIDDEN**2 * layers // topology.pp + VOCABULARY * HIDDEN
        hops = {
            topology.rank_at(stage, replica, (shard + 1) % topology.tp): activations
            * 4
            * layers
            // topology.pp,
            topology.rank_at(stage, (replica + 1) % topology.dp, shard): 4 * weights,
        }
        if stage + 1 < topology.pp:
            # At two stages, the tied embedding's gradient takes the same way.
            embedding = 4 * VOCABULARY * HIDDEN // topology.tp if topology.pp == 2 else 0
            hops[topology.rank_at(stage + 1, replica, shard)] = 2 * activations + embedding
        found |= {tuple(sorted((rank, peer))): size for peer, size in hops.items() if peer != rank}
    return found


def megabits_for(nbytes, extra_ms):
    return nbytes * 8 / extra_ms / 1000


def drill(job, cause, ranks, **how):
    """Returns the names that were given, and how many steps the right one took."""
    known = len(job.events("slowdown_detected"))
    began = inject(job, *ranks, **how)

    def named():
        events = job.events("slowdown_detected")[known:]
        return [(e["cause"], tuple(e["ranks"]), e["step"] - began) for e in events]

    while (
        not any(name[:2] == (cause, ranks) for name in named())
        and job.advance(1)["step"] < began + MAX_STEPS
    ):
        pass
    ended = inject(job)
    while (status := job.advance(1))["episodes"] and status["step"] < ended + MAX_STEPS:
        pass
    job.advance(STEPS_BETWEEN)
    names = {name[:2] for name in named()} - {("unknown", ())}
    return names, min((name[2] for name in named() if name[:2] == (cause, ranks)), default=None)


def run_layout(name, count, random_source):
    tp, pp = LAYOUTS[name]
    topology = Topology(tp, pp, 4 // (tp * pp))
    pace_ms = {"PP 4": 10, "DP 4": 15, "PP 2 x DP 2": 11, "TP 2 x PP 2": 8}[name]
    size = ("--layers", LAYERS, "--global-batch-size", MICRO_BATCHES, "--pace-ms", pace_ms)
    with running(*PACED, *four_ranks(name), *size, "--mitigate", "off") as job:
        job.wait_running(step=HEALTHY_STEPS)
        healthy_ms = median_ms(job.steps())
        for _ in range(count):
            severity = random_source.choice(SEVERITIES)
            if random_source.random() < LINK_SHARE:
                ranks, nbytes = random_source.choice(sorted(links(topology).items()))
                cause, how = "link", {"megabits": megabits_for(nbytes, (severity - 1) * healthy_ms)}
            else:
                cause, ranks, how = "compute", (random_source.randrange(4),), {"factor": severity}
            names, delay = drill(job, cause, ranks, **how)
            right = names == {(cause, ranks)}
            outcome = (
                f"named after {delay} steps" if right else f"WRONG: {sorted(names) or 'not named'}"
            )
            print(f"{name}, {cause} {list(ranks)} at {severity}x: {outcome}", flush=True)
            yield right, delay


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=25, help="drills for each layout")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    options = parser.parse_args()
    results = [
        result
        for name in options.layout or LAYOUTS
        for result in run_layout(name, options.each, random.Random(f"{options.seed} {name}"))
    ]
    delays = [delay for right, delay in results if right]
    with Targets() as targets:
        words = f"emulated: {len(delays)} of {len(results)} right, after a median "
        words += f"of {statistics.median(delays)} steps"
        targets.check(len(delays) >= MIN_RIGHT * len(results), f"{words} (at least 99%)")


if __name__ == "__main__":
    main()
