import os

import pytest

from tests.stock.jobs import checkout


@pytest.fixture
def release(request):
    """The environment in which the script finds its Megatron."""
    if request.param == "installed":
        return {}
    paths = filter(None, [str(checkout()), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def start(supervisor, release):
    return lambda *arguments, env=None, **options: supervisor(
        *arguments, env=release | (env or {}), **options
    )
