"""Read the fixtures. Those of 0166ac4 lie in fixtures/, and each later release has a folder."""

import json
import tarfile
from pathlib import Path

import pytest

FIXTURES = Path(__file__).with_name("fixtures")


def pinned(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def unpack(name, folder):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


def check_losses(job, sequel):
    """The job's first steps must be those with which the release went on."""
    losses = {int(step): loss for step, loss in sequel["losses"].items()}
    job.wait_for(lambda: max(losses) in job.losses(), f"step {max(losses)}")
    first = dict(list(job.losses().items())[: len(losses)])
    # Another CPU sums in another order.
    assert first == pytest.approx(losses, abs=1e-4)
