"""One slow rank among those that wait for it on the NCCL double, through a real supervisor."""

import re
from pathlib import Path

import numpy as np
import pytest

from failslow.runlog.rank_history import read_rank_history
from tests.probe import native

TRAINER = Path(__file__).with_name("double_trainer.py")
FAULT_STEP, HEALTHY_MS = 35, 100
slow = pytest.mark.slow


@pytest.fixture
def doubled(supervisor, tmp_path):
    def start(ranks, parallel, *fault):
        flags = ("--nproc-per-node", ranks, "--tp", ranks if parallel == "tp" else 1)
        script = (TRAINER, "--parallel", parallel, "--faulty", 1, "--from-step", FAULT_STEP)
        env = native.double_env(tmp_path) | {"PYTHONPATH": str(native.ROOT)}
        return supervisor(*flags, "--", *script, *fault, env=env)

    return start


def named(job):
    return [event for event in job.events("slowdown_detected") if event["ranks"]]


def latest_sample(job):
    return list(read_rank_history(job.run_folder))[-1].ranks


def name_one_rank(job):
    job.wait_for(lambda: named(job) or len(job.steps()) > 200, "a rank to be named")
    assert named(job), job.story()
    event = named(job)[0]
    job.wait_running(step=event["step"] + 10)
    assert [(each["cause"], each["ranks"]) for each in named(job)] == [("compute", [1])]
    assert not job.events("hardware_tested") and "failslow:" not in job.output()
    return event


@pytest.mark.parametrize(
    ("ranks", "parallel"),
    [(3, "tp"), *(pytest.param(8, kind, marks=slow) for kind in ("tp", "ep", "fp8", "gather"))],
)
def test_the_slow_rank_alone_is_named(doubled, ranks, parallel):
    job = doubled(ranks, parallel, "--slow-gpu", 1.5)
    assert "host" not in name_one_rank(job)["message"]
    expected = np.where(np.arange(ranks) == 1, 1.5, 1) * HEALTHY_MS
    assert latest_sample(job)["compute_ms"] == pytest.approx(expected, rel=0.001)


@slow
def test_every_step_is_sampled_once_steps_are_slower(doubled):
    job = doubled(2, "dp", "--slow-gpu", 3)
    name_one_rank(job)
    steps = [sample.step for sample in read_rank_history(job.run_folder)]
    assert 1 in np.diff([step for step in steps if step > FAULT_STEP])


@slow
@pytest.mark.parametrize("parallel", ["tp", "ep", "fp8"])
def test_with_the_waits_left_in_all_ranks_look_alike(doubled, parallel):
    job = doubled(8, parallel, "--slow-gpu", 1.5, "--keep-waits")
    job.wait_running(step=FAULT_STEP + 50)
    assert (latest_sample(job)["compute_ms"] >= 1.5 * HEALTHY_MS).all()
    assert not named(job)


@slow
def test_a_slow_hand_written_get_batch_is_named_as_the_host(doubled):
    event = name_one_rank(doubled(3, "dp", "--host-ms", 50))
    (extra_ms,) = re.findall(r"Slow host: rank 1 spends (\d+) ms more", " ".join(event["evidence"]))
    assert 30 < int(extra_ms) <= 50
    assert "on the host, not on the GPU" in event["message"]
