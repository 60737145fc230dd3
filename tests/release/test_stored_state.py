"""The snapshots that da457cd stored, and the checkpoints that it tied to a moved split, resume.

make_fixtures_da457cd.py says how the fixtures were made.
"""

import shutil

import pytest

from tests.release.pinned import FIXTURES, check_losses, pinned, unpack
from tests.stock.jobs import OWN_SCRIPT


@pytest.mark.parametrize(
    ("name", "beside"),
    [
        pytest.param("bundled_snapshot", FIXTURES / "config.yaml", id="bundled_snapshot"),
        *(
            pytest.param(name, OWN_SCRIPT, id=name, marks=pytest.mark.compat)
            for name in ("stock_snapshot", "tied_torch_format", "tied_optimizer")
        ),
    ],
)
def test_the_same_command_goes_on_as_that_release_did(supervisor, tmp_path, name, beside):
    sequel = pinned(f"da457cd/{name}")
    unpack(f"da457cd/{name}", tmp_path / "node")
    shutil.copy(beside, tmp_path / "node")
    job = supervisor(*sequel["arguments"])
    check_losses(job, sequel)
    start = job.events("generation_started")[0]
    assert (start["source"], start["step"]) == (sequel["start"]["source"], sequel["start"]["step"])
    status = job.wait_running()
    assert {name: status[name] for name in sequel["plan"]} == sequel["plan"]
    job.stop()
