"""Installed from a wheel or a git URL, it runs the main job from any folder."""

import json
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import clean_environment, free_port

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(tmp_path, source):
    def run(*words):
        env = clean_environment()
        done = subprocess.run(
            list(map(str, words)), cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "env")
    programs = tmp_path / "env" / "bin"
    # Borrows torch and the other packages, but not the editable failslow.
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    target = f"git+file://{ROOT}"
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", target)
        (target,) = tmp_path.glob("*.whl")
    run(programs / "pip", "install", "--no-deps", "--ignore-installed", target)

    probe = json.loads(run(programs / "failslow", "doctor", "--json"))["probe_path"]
    assert Path(probe).is_relative_to(packages)
    shown = run(
        programs / "failslow-run", "--tp", 2, "--pp", 2, "--iter", 3, "--redis-port", free_port()
    )
    assert "Training finished at step 3" in shown
    assert (tmp_path / "trainlog" / "latest" / "report.html").exists()
