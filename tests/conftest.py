import contextlib

import pytest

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
