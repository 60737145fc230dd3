"""How close `--mitigate auto` comes to the best fixed plan on paced jobs. Emulated.

Each case slows a rank or a link, lets the job settle, ends the fault and waits for the way back.
Then, under the same fault, it really runs the fixed plans that a plain estimate ranks best.
"""

import argparse
import dataclasses
import itertools
import tempfile

from benchmarks.common import (
    LAYOUTS,
    PACED,
    Targets,
    four_ranks,
    inject,
    mean_interval_ms,
    median_ms,
    next_steps,
    running,
)
from benchmarks.drills import links, megabits_for
from benchmarks.proportional import proportional_plan
from failslow.protocol.requests import Request
from failslow.topology.layout import Topology
from failslow.topology.split import Plan
from tests.harness import Reference

FACTORS = (1.5, 2, 4)
SLOW_RANK, SLOW_LINK = 1, (0, 1)
# Layers, micro-batches and pace: steps of about half a second.
SIZES = {
    "PP 4": (12, 6, 6),
    "DP 4": (2, 16, 10),
    "PP 2 x DP 2": (8, 8, 6),
    "TP 2 x PP 2": (8, 4, 7),
}
EPISODE_STEPS, SETTLED_STEPS, TRIAL_STEPS, CANDIDATES, MAX_STEPS_BACK = 45, 8, 5, 4, 120
WITHIN, TOLERANCE = 0.05, 1e-4


def splits(total, parts):
    for cuts in itertools.combinations(range(1, total), parts - 1):
        yield tuple(b - a for a, b in itertools.pairwise((0, *cuts, total)))


def likely_best(topology, healthy, factor):
    """By the textbook time of a pipeline, which owes nothing to the planner."""
    slow = (topology.stage_of(SLOW_RANK), topology.replica_of(SLOW_RANK))

    def estimate(plan):
        times = []
        for replica, count in enumerate(plan.micro_batches):
            stages = [
                n * (factor if (i, replica) == slow else 1) for i, n in enumerate(plan.layers)
            ]
            times.append(sum(stages) + (count - 1) * max(stages))
        return sorted(times, reverse=True)

    plans = itertools.product(
        splits(sum(healthy.layers), topology.pp), splits(sum(healthy.micro_batches), topology.dp)
    )
    return sorted(itertools.starmap(Plan, plans), key=estimate)[:CANDIDATES]


def plan_of(status):
    return Plan(*(tuple(status[name]) for name in ("layers", "micro_batches", "placement")))


def apply(job, plan):
    current = plan_of(job.wait_running())
    moves = (plan.layers, plan.placement) != (current.layers, current.placement)
    change = dataclasses.replace(plan, placement=plan.placement or (0, 1, 2, 3))
    job.client().ask(
        Request(action="restart", change=change)
        if moves
        else Request(action="rebalance", change=Plan(micro_batches=plan.micro_batches))
    )


def run_case(job, healthy, healthy_ms, fault, candidates, proportional):
    began = inject(job, *fault[0], **fault[1]) + 2
    chosen = plan_of(job.wait_running(step=began + EPISODE_STEPS))
    episode = [step for step in job.steps() if began <= step["step"] <= began + EPISODE_STEPS]
    settled_ms = median_ms(episode[-SETTLED_STEPS:])
    episode_ms = mean_interval_ms(episode)
    ended = inject(job)
    while (status := job.advance(1))["step"] < ended + MAX_STEPS_BACK:
        if not status["episodes"] and (plan_of(status).layers, plan_of(status).micro_batches) == (
            healthy.layers,
            healthy.micro_batches,
        ):
            break
    steps_back = status["step"] - ended

    apply(job, healthy)
    inject(job, *fault[0], **fault[1])
    job.advance(2)
    times = {}
    for plan in dict.fromkeys([healthy, proportional, *candidates, chosen]):
        apply(job, plan)
        times[plan] = median_ms(next_steps(job, TRIAL_STEPS))
    inject(job)
    apply(job, healthy)
    job.wait_for(lambda: not job.status()["episodes"], "the episode's end")
    job.client().ask(Request(action="release"))
    best = min(times, key=times.get)
    recovered = (1 / episode_ms - 1 / times[healthy]) / (1 / healthy_ms - 1 / times[healthy])
    words = (
        f"healthy {healthy_ms:.0f} ms, no action {times[healthy]:.0f}, "
        f"proportional {times[proportional]:.0f}, "
        f"auto {settled_ms:.0f} {dataclasses.astuple(chosen)}, best "
        f"of {len(times)} {times[best]:.0f} "
        f"{dataclasses.astuple(best)}; recovered {recovered:.0%}; back in {steps_back} steps"
    )
    return times[best] / settled_ms, words


def cases(name, topology, healthy, healthy_ms):
    for factor in FACTORS:
        proportional = proportional_plan(topology, healthy, {SLOW_RANK: factor})
        yield (
            f"{factor}x",
            ((SLOW_RANK,), {"factor": factor}),
            likely_best(topology, healthy, factor),
            proportional,
        )
    if name == "PP 2 x DP 2":
        nbytes = links(topology, *SIZES[name][:2])[SLOW_LINK]
        # The slow pair of slots can be replicas, as now, or neighbouring stages, or neither.
        placed = [dataclasses.replace(healthy, placement=p) for p in ((0, 2, 1, 3), (0, 2, 3, 1))]
        yield (
            "slow link",
            (SLOW_LINK, {"megabits": megabits_for(nbytes, healthy_ms)}),
            placed,
            healthy,
        )


def run_layout(name, labels, targets, reference):
    (tp, pp), (layers, micro_batches, pace_ms) = LAYOUTS[name], SIZES[name]
    topology = Topology(tp, pp, 4 // (tp * pp))
    model = (*PACED, *four_ranks(name), "--layers", layers, "--global-batch-size", micro_batches)
    with running(*model, "--pace-ms", pace_ms, "--mitigate", "auto") as job:
        healthy = plan_of(job.wait_running(step=20))
        healthy_ms = median_ms(job.steps())
        for label, *case in cases(name, topology, healthy, healthy_ms):
            if labels and label not in labels:
                continue
            ratio, words = run_case(job, healthy, healthy_ms, *case)
            targets.check(
                ratio >= 1 - WITHIN, f"emulated {name}, {label}: {ratio:.3f} of the best. {words}"
            )
            job.advance(10)
        job.stop()
        check_loss(targets, name, reference, model, job.losses())


def check_loss(targets, name, reference, model, losses):
    error = reference.check(model, losses, tolerance=float("inf"))
    words = f"{name}: over {len(losses)} steps the loss differs by at most {error:.1e}"
    targets.check(error <= TOLERANCE, f"{words} (at most {TOLERANCE:g})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, action="append")
    parser.add_argument("--case", action="append", help="such as 2x, or slow link")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Targets() as targets:
        for name in options.layout or LAYOUTS:
            run_layout(name, options.case, targets, Reference(scratch))


if __name__ == "__main__":
    main()
