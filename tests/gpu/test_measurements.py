"""What is measured on a real GPU and real NCCL. The ranks share one card."""

import os

import numpy as np
import pytest

from failslow.node.telemetry.sensors import visible_gpus
from tests.scripts import test_host_time, test_own_loop
from tests.scripts.test_hooks import measurements
from tests.scripts.test_unchanged import named_ranks, wait_for_steps

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_one_gpu(supervisor):
    def start(ranks, *script):
        if not visible_gpus(os.environ):
            pytest.skip("needs a GPU")
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        flags = ("--device", "cuda", "--share-gpu", "--nproc-per-node", ranks)
        return supervisor(*flags, "--", *script, env={"CUDA_VISIBLE_DEVICES": first})

    return start


def test_an_own_loops_slow_shard_alone_is_named(on_one_gpu):
    job = on_one_gpu(2, test_own_loop.SCRIPT, "--shards", 2)
    wait_for_steps(job, 40)
    (job.folder / "slow").touch()
    job.wait_for(lambda: named_ranks(job), "a rank to be named", seconds=90)
    (job.folder / "finish").touch()
    job.finish()
    assert all(ranks == [1] for ranks in named_ranks(job)) and not job.events("hardware_tested")
    assert f"made {len(job.steps())} steps" in job.output() and "failslow:" not in job.output()

    step, rows = max(measurements(job).items())
    healthy, sick = rows
    assert sick["layer_ms"] > 1.5 * healthy["layer_ms"] and healthy["wait_ms"] > sick["wait_ms"]
    assert (rows["data_ms"] + rows["optimizer_ms"] < sick["compute_ms"] / 2).all()
    own_ms = job.steps()[step - 2]["time_ms"]
    assert np.mean(rows["sampled_step_ms"]) == pytest.approx(own_ms, rel=0.01)


def test_a_rank_that_is_slow_in_its_own_code_is_named(on_one_gpu):
    test_host_time.check_that_the_host_is_named(on_one_gpu(3, test_host_time.SCRIPT), 40)
