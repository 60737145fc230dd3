from pathlib import Path

from tests.scripts.test_unchanged import wait_for_steps

SCRIPT = Path(__file__).with_name("host_script.py")


def check_that_the_host_is_named(job, healthy_steps):
    def named():
        return [event for event in job.events("slowdown_detected") if event["ranks"]]

    wait_for_steps(job, healthy_steps)
    (job.folder / "slow").touch()
    job.wait_for(lambda: named() or len(job.steps()) > 300, "a rank to be named")
    assert [event["ranks"] for event in named()] == [[1]], job.story()
    assert "Slow host: rank 1 spends" in " ".join(named()[0]["evidence"])
    assert "on the host, not on the GPU" in named()[0]["message"]


def test_a_rank_that_is_slow_in_its_own_code_is_named(supervisor):
    check_that_the_host_is_named(supervisor("--nproc-per-node", 3, "--", SCRIPT), 15)
