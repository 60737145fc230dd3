"""What all measuring costs a rank in one step: hooks, Gloo records, the report and the agreement.

A real job takes it out of every other step. The job has the main job's layers and micro-batches,
and so its number of hooks and calls, but a narrow model, so that the difference stands out.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import ENDLESS, Targets, running

STEPS, WARM_STEPS, MAX_MS = 400, 20, 3.0
NARROW = ("--hsize", 16, "--seq-length", 4, "--micro-batch-size", 1, "--global-batch-size", 8)
# Two ranks, a core each. A rank of the first has all that one of the main job has.
JOBS = {
    "4 layers at TP 2": ("--tp", 2, "--pp", 1, "--layers", 4),
    "4 layers at TP 2, without Gloo's records": ("--tp", 2, "--pp", 1, "--layers", 4, "--probe", 0),
    "4 layers a stage at PP 2": ("--tp", 1, "--pp", 2, "--layers", 8),
}


def cost_ms(arguments):
    """The median difference of neighbouring steps, with its standard error."""
    with tempfile.TemporaryDirectory() as costs:
        env = {"PYTHONPATH": str(Path(__file__).parent / "alternate"), "STEP_COSTS": costs}
        with running(
            *ENDLESS, *NARROW, *arguments, "--iter", STEPS, "--mitigate", "off", env=env
        ) as job:
            job.finish(seconds=900)
        pairs = np.concatenate([np.loadtxt(path)[WARM_STEPS:] for path in Path(costs).iterdir()])
    differences = pairs[pairs[:, 0] == 1, 1] - pairs[pairs[:, 0] == 0, 1]
    resampled = np.random.default_rng(1).choice(differences, (500, len(differences)))
    return np.median(differences), np.median(resampled, axis=1).std()


def main():
    with Targets() as targets:
        for name, arguments in JOBS.items():
            cost, error = cost_ms(arguments)
            words = f"{name}: {cost:.2f} ± {error:.2f} ms, {cost / 1000:.2%} of a one-second step"
            targets.check(cost <= MAX_MS, f"{words} (at most 0.3%)")


if __name__ == "__main__":
    main()
