"""A rank is judged by all of its own time, however little of that is in its passes."""

import itertools

import numpy as np
import pytest

from failslow.detect.detector import Detector
from failslow.measure.step import Step, rank_rows
from failslow.topology.layout import Topology

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FAULT_STEP, STEPS = 50, 75
COMPUTE_MS = (0.2, 1, 10, 200)
# Of a healthy rank's own time, what is outside its passes.
SHARES = (0.1, 0.5, 0.9, 0.998)
NOISES = ("light", "heavy", "bursty")
GRID = list(itertools.product(COMPUTE_MS, SHARES, NOISES))


def named_in(compute_ms, share, noise, slow="", outside="host_ms"):
    """The episodes that name ranks. From `FAULT_STEP`, `slow` adds half to rank 1's own time."""
    seed = GRID.index((compute_ms, share, noise))
    random, ranks = np.random.default_rng(seed), 2 + seed // len(NOISES) % 3
    detector, named = Detector(Topology(dp=ranks)), []
    own_ms, bursting = compute_ms / (1 - share), np.zeros(ranks, bool)
    # Up to several times the passes, but never so much of a step that it is a fault itself.
    scatter_ms = min(4 * compute_ms, 0.04 * own_ms)
    for number in range(1, STEPS):
        rows = rank_rows(ranks)
        rows["host_ms"] = 0
        rows["compute_ms"] = compute_ms * random.lognormal(0, 0.02, ranks)
        rows[outside] = share * own_ms * random.lognormal(0, 0.01, ranks)
        bursting ^= random.random(ranks) < 1 / 8
        extra = {"light": 0, "heavy": random.exponential(0.5, ranks), "bursty": bursting}[noise]
        rows["compute_ms"] += scatter_ms * extra
        rows["cpu_wait_ms"] = scatter_ms * extra * random.random(ranks)
        if slow and number >= FAULT_STEP:
            rows[slow][1] += own_ms / 2
        busy_ms = rows["compute_ms"] + rows[outside]
        rows["wait_ms"] = busy_ms.max() - busy_ms
        named += detector.observe(Step(number, float(busy_ms.max()), ranks=rows))
    return [episode for episode in named if episode.ranks]


def check_that_rank_1_is_named(episodes):
    assert [(episode.cause, episode.ranks) for episode in episodes] == [("compute", (1,))]
    assert FAULT_STEP <= episodes[0].detected_step <= FAULT_STEP + 10
    return " ".join(episodes[0].evidence)


@pytest.mark.parametrize(("compute_ms", "share", "noise"), GRID)
def test_a_slow_host_is_named(compute_ms, share, noise):
    evidence = check_that_rank_1_is_named(named_in(compute_ms, share, noise, "host_ms"))
    assert "Slow host: rank 1" in evidence and "CPU contention" not in evidence


@pytest.mark.parametrize(("compute_ms", "share", "noise"), GRID)
def test_a_healthy_job_names_nobody(compute_ms, share, noise):
    assert not named_in(compute_ms, share, noise)


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize("outside", ["data_ms", "optimizer_ms"])
def test_the_loader_and_the_optimizer_are_its_own_time_too(share, outside):
    assert not named_in(0.2, share, "bursty", outside=outside)
    evidence = check_that_rank_1_is_named(named_in(0.2, share, "bursty", outside, outside))
    assert "Slow host" not in evidence
    assert ("Slow data loader" in evidence) == (outside == "data_ms")


@pytest.mark.parametrize("share", SHARES)
def test_slow_passes_are_not_put_down_to_the_host(share):
    assert "host" not in check_that_rank_1_is_named(named_in(1, share, "heavy", "compute_ms"))
