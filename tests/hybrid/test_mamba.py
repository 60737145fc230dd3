import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import clean_environment

HERE = Path(__file__).parent


@pytest.mark.compat
def test_mambas_state_steps_on_at_another_split_as_it_would_have(tmp_path):
    env = clean_environment(OMP_NUM_THREADS="1", PYTHONPATH=str(HERE.parents[1]))
    subprocess.run([sys.executable, HERE / "mamba_state.py", tmp_path], env=env, check=True)
