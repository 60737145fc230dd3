"""The unchanged pretrain_gpt.py on Transformer Engine's layers and its precision-aware Adam."""

import os
import signal

import pytest

from tests.stock.jobs import MODEL, ON_ENGINE, PP2_DP2, References, checkout, layers, pids

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

NARROW = (
    *("--bf16", "--use-distributed-optimizer", "--use-precision-aware-optimizer"),
    *("--exp-avg-dtype", "fp8", "--exp-avg-sq-dtype", "fp16"),
)


def test_narrow_moments_survive_a_kill_exactly_and_a_live_move_closely(supervisor, tmp_path):
    script = ("--", checkout() / "pretrain_gpt.py", *MODEL, *NARROW, "--num-workers", 0)
    command = (*PP2_DP2, *script, "--data-cache-path", tmp_path / "data-cache")
    paths = filter(None, [str(ON_ENGINE), os.environ.get("PYTHONPATH")])
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    job = supervisor(*command, env=env)
    killed_at = job.wait_running(step=8)["step"]
    os.kill(job.worker_pid(2), signal.SIGKILL)
    job.wait_running(generation=2, step=killed_at + 3)
    before, unmoved = pids(job), job.losses()
    job.must("repartition", "1,3")
    assert layers(job) == [[0]] * 2 + [[1, 2, 3]] * 2 and pids(job) == before
    job.advance(4)
    job.kill()
    sources = [event["source"] for event in job.events("generation_started")]
    assert sources == ["nothing", "snapshot", "live"]
    references = References(tmp_path)
    assert references.worst_difference(job, command, env=env) < 0.02
    (expected,) = references._losses.values()
    assert unmoved == {step: expected[step] for step in unmoved}
