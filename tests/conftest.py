import contextlib

import pytest

from tests.faulty_disk import FaultyDisk, can_mount
from tests.harness import Reference, Supervisor


@pytest.fixture
def supervisor(tmp_path):
    """Starts supervisors, and kills those that still run when the test ends."""
    with contextlib.ExitStack() as stack:

        def start(*arguments, name="node", **options):
            return stack.enter_context(Supervisor(tmp_path / name, *arguments, **options))

        yield start


@pytest.fixture(scope="session")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("undisturbed"))


@pytest.fixture
def disk(tmp_path):
    """Ask for it before `supervisor`, so that it outlives the jobs."""
    if not can_mount():
        pytest.skip("needs FUSE")
    with FaultyDisk(tmp_path / "faulty") as mounted:
        yield mounted
