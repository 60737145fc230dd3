"""The asynchronous NCCL double's records, through the real probe, agent and detector."""

from pathlib import Path

import pytest

from tests.probe import native

JOB = Path(native.__file__).with_name("double_job.py")
FAULT_STEP = 45


@pytest.fixture
def doubled(supervisor, tmp_path):
    def start(flags, *fault):
        job = (JOB, "--tp", 1, "--pp", 2, "--steps", 5000, "--compute-ms", 15)
        return supervisor(
            *("--tp", 1, "--pp", 2, "--nproc-per-node", 4, *flags, "--"),
            *(*job, "--from-step", FAULT_STEP, *fault),
            env=native.double_env(tmp_path),
        )

    return start


def names(job):
    return [(event["cause"], event["ranks"]) for event in job.events("slowdown_detected")]


@pytest.mark.parametrize(
    ("fault", "name"),
    [(("--late", 2, 3), ("compute", [2])), (("--slow-link", 0, 1, 30), ("link", [0, 1]))],
)
def test_device_times_name_a_slow_gpu_and_a_slow_link(doubled, fault, name):
    job = doubled(["--device-timing"], *fault)
    job.wait_for(lambda: name in names(job), f"{name} to be named")
    assert all(given in (name, ("unknown", [])) for given in names(job))


def test_a_stuck_gpu_is_named(doubled):
    """If it sticks outside a timing window, then when it sticks again."""
    job = doubled(["--device-timing", "--hang-timeout", 4, "--max-restarts", 1], "--stuck", 3)
    job.wait_for(lambda: any(hang["ranks"] for hang in job.events("hang_detected")), "a name")
    assert [hang["ranks"] for hang in job.events("hang_detected")] in ([[3]], [[], [3]])


def test_host_times_alone_name_nobody(doubled):
    job = doubled([], "--late", 2, 3)
    detected = job.wait_for_event("slowdown_detected")["step"]
    job.wait_running(step=max(detected, FAULT_STEP) + 20)
    assert {(cause, tuple(ranks)) for cause, ranks in names(job)} == {("unknown", ())}
