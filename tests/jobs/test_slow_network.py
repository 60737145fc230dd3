import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos import ISOLATE


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_really_slowed_link_is_named_by_tests_alone(tmp_path):
    if not shutil.which("tc") or subprocess.run([*ISOLATE, "true"]).returncode:
        pytest.skip("needs tc and user namespaces")
    command = [*ISOLATE, sys.executable, "-m", "tests.jobs.slow_network", tmp_path]
    assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == 0
