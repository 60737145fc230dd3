"""Memory and work at risk at real sizes, through the product's own budget and schedule.

Simulated: no model is built. Bytes follow from 14 a parameter, and seconds from the speeds below.
"""

import random
import statistics

from benchmarks.common import Targets
from failslow.measure.copy_rate import CopyRate
from failslow.protocol.snapshots import SnapshotId
from failslow.storage import budget
from megatron_patches.state.copy_schedule import CopySchedule
from megatron_patches.state.snapshot_cost import SnapshotCost

GB, BYTES_A_PARAMETER, RANKS_A_NODE, IN_USE = 10**9, 14, 8, 100 * 10**9
# Measured on one H100: the pinned copy's seconds a GB, and the share of it that a step shows.
OFF_THE_GPU, UNHIDDEN = 0.04, 0.1
# Assumed: a link of 100 Gbit/s, of which training leaves a quarter.
LINK, LEFT, STEP_SECONDS, NOISE, STEPS = 12.5e9, 0.25, 5.0, 0.005, 4000
JOBS = (("8B", 8, 2), ("70B", 70, 8), ("671B MoE", 671, 128))
HOSTS = (1000, 2000)


def risks(state: int, allotment: budget.Allotment) -> tuple[float, float | None, float, float]:
    """Mean seconds at risk for a worker and a node, the share of time with a copy, and the cost."""
    chance, cost, finder, copies = random.Random(0), SnapshotCost(), CopyRate(), CopySchedule(None)
    copies.allotment = allotment
    writing = state / GB / RANKS_A_NODE * OFF_THE_GPU
    taken, unsent, waits, arrived, seen = 0, 0.0, False, None, []
    for step in range(1, STEPS):
        snapshots = step - taken >= cost.interval()
        if snapshots:
            copies.note(step, pending=unsent > 0, arrived=unsent <= 0)
            taken = step
            if copies.wants(SnapshotId(1, step)):
                unsent, waits = state, True
        waits = unsent > 0 and waits and finder.resting
        rate = min(finder.rate, LINK) if unsent > 0 and not waits else 0
        seconds = STEP_SECONDS * (1 + max(0, rate / LINK - LEFT)) + snapshots * writing * UNHIDDEN
        measured = seconds * chance.gauss(1, NOISE)
        if snapshots:
            cost.snapshot_step(measured, 0.001, writing)
        else:
            cost.plain_step(measured)
        finder.add(measured * 1000, rate)
        if rate:
            unsent -= rate * seconds
            arrived = copies.sending if unsent <= 0 else arrived if allotment.copies > 1 else None
        # The step under way is half made, on average.
        seen.append((step - taken + 0.5, arrived and step - arrived.step + 0.5, seconds))
    worker, node, lengths = zip(*seen[STEPS // 4 :], strict=True)
    covered = list(filter(None, node))
    return (
        statistics.mean(worker) * STEP_SECONDS,
        statistics.mean(covered) * STEP_SECONDS if covered else None,
        len(covered) / len(node),
        statistics.mean(lengths) / STEP_SECONDS - 1,
    )


def main() -> None:
    print("| Model | Nodes | State a node | Host | Places | With a save | Worker | Node | Cost |")
    with Targets() as targets:
        checks = []
        for name, billions, count in JOBS:
            state = BYTES_A_PARAMETER * billions * GB // count
            for host in HOSTS:
                nodes = [
                    budget.NodeMemory(state, state, state, host * GB - IN_USE, host * GB)
                ] * count
                allotment = budget.allot(nodes).allotment
                peak = budget.needed(nodes, 0, allotment) + state
                worker, node, covered, cost = risks(state, allotment)
                lost = "the checkpoint" if node is None else f"{node:.0f} s"
                lost += f", {covered:.0%} of the time" if 0 < covered < 1 else ""
                print(
                    f"| {name} | {count} | {state / GB:.0f} GB | {host:,} GB | {allotment.own} + "
                    f"{allotment.copies} | {peak / GB:.0f} GB | {worker:.0f} s | {lost} | "
                    f"{cost:.1%} |"
                )
                checks.append((peak + IN_USE < host * GB, worker, cost))
        fits, worker, cost = zip(*checks, strict=True)
        targets.check(all(fits), "every job has room for a save (simulated)")
        targets.check(
            max(worker) < 60, f"a killed worker loses at most {max(worker):.0f} s of work"
        )
        targets.check(max(cost) <= 0.01, f"snapshots and copies cost at most {max(cost):.1%}")


if __name__ == "__main__":
    main()
