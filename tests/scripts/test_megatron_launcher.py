import os

import pytest

from tests.stock.jobs import MODEL, OWN_SCRIPT, SAVING, checkout


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_under_a_launcher_a_megatron_script_gets_megatrons_hooks_alone(supervisor):
    flags = ("--nproc-per-node", 2, "--launcher", "torchrun", "--mitigate", "off")
    paths = os.pathsep.join(filter(None, [str(checkout()), os.environ.get("PYTHONPATH")]))
    job = supervisor(*flags, "--", OWN_SCRIPT, *MODEL, *SAVING, env={"PYTHONPATH": paths})
    assert all(worker["layers"] for worker in job.wait_running(step=3)["workers"])
    job.stop()
    assert list(job.losses()) == list(range(1, len(job.steps()) + 1))
    assert "not hooked" not in job.output() and "without hooks" not in job.output()
