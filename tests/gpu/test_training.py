"""The bundled trainer on real GPUs."""

import os

import pytest

from failslow.node.sensors import visible_gpus
from tests.harness import TINY

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

MODEL = (*TINY, "--pace-ms", 0, "--hsize", 512, "--heads", 8, "--seq-length", 128, "--dropout", 0)


@pytest.fixture
def on_gpus(supervisor):
    def start(count, *arguments, name="node"):
        if len(visible_gpus(os.environ)) < count:
            pytest.skip(f"needs {count} GPU(s)")
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
        ranks = ("--device", "cuda", "--nproc-per-node", count)
        return supervisor(
            *MODEL, *ranks, *arguments, name=name, env={"CUDA_VISIBLE_DEVICES": visible}
        )

    return start


def assert_goes_on_as_undisturbed(job, undisturbed):
    """GPU kernels are not deterministic, but lost optimizer state would show far above this."""
    losses = job.losses()
    assert list(losses) == list(range(1, len(losses) + 1))
    undisturbed.wait_running(step=len(losses))
    undisturbed.stop()
    expected = undisturbed.losses()
    assert max(abs(loss - expected[step]) for step, loss in losses.items()) < 0.05
    assert losses[len(losses)] < losses[1]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_one_gpu_restarts_both_ways_and_is_measured(on_gpus, precision):
    arguments = ("--tp", 1, "--pp", 1, "--precision", precision, "--preflight")
    job = on_gpus(1, *arguments)
    (worker,) = job.wait_running(step=10)["workers"]
    assert worker["gpu_clock_mhz"] > 0 and worker["memory_free_mb"] > 0
    job.wait_for(lambda: job.wait_running()["workers"][0]["compute_ms"], "a sampled step")
    assert job.events("preflight")[0]["matmul_ms"]["0"] > 0
    job.must("restart")
    job.must("restart", "--disk")
    job.stop()
    assert not job.events("telemetry_off") and "measurements are off" not in job.output()
    assert_goes_on_as_undisturbed(job, on_gpus(1, *arguments, name="undisturbed"))


def test_two_gpus_repartition_over_nccl(on_gpus):
    arguments = ("--tp", 1, "--pp", 2, "--precision", "bf16", "--device-timing")
    job = on_gpus(2, *arguments)
    job.wait_running(step=10)
    job.must("repartition", "1,3")
    job.must("reassign", "1,0")
    job.must("repartition", "3,1", "--disk")
    job.stop()
    assert not job.events("probe_silent")
    assert_goes_on_as_undisturbed(job, on_gpus(2, *arguments, name="undisturbed"))


def test_a_slowed_gpu_is_named(on_gpus):
    job = on_gpus(2, "--tp", 1, "--pp", 1, "--allow-inject")
    job.wait_running(step=200)
    job.must("inject", "--rank", 1, "--factor", 3, "--seconds", 0)
    job.wait_for(lambda: any(e["ranks"] == [1] for e in job.events("slowdown_detected")), "rank 1")
