"""However and wherever it is installed, it runs."""

import json
import os
import shutil
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

import failslow
import megatron_patches
from tests.harness import clean_environment, free_port

ROOT = Path(__file__).parents[2]

HOOKED = """
import ctypes, os
assert ctypes.CDLL(None).ncclAllReduce
assert os.environ["FAILSLOW_WORKER_PID"] == str(os.getpid())
"""


def test_a_path_with_a_space_and_a_colon_keeps_the_probe_and_the_hooks(tmp_path):
    home = tmp_path / "my tools:v1"
    for package in (failslow, megatron_patches):
        shutil.copytree(package.__path__[0], home / package.__name__)
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    (packages / "all.pth").write_text("\n".join(map(str, [home, *sys.path])))
    (tmp_path / "script.py").write_text(HOOKED)

    def run(module, *words):
        start = f"from failslow.cli.{module} import main; main()"
        command = [tmp_path / "env/bin/python", "-c", start, *words]
        env = clean_environment()
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert Path(json.loads(run("main", "doctor", "--json"))["probe_path"]).is_relative_to(home)
    run("run", "--redis-port", str(free_port()), "--", "script.py")


def test_triton_is_not_required_as_that_would_replace_nvidias():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not [name for name in project["dependencies"] if "triton" in name]


@pytest.mark.compat
def test_a_megatron_that_lacks_triton_says_how_to_get_it(supervisor, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    job = supervisor("--max-restarts", 0, env={"PYTHONPATH": str(tmp_path)})
    job.finish(1)
    assert "pip install triton" in job.console().splitlines()[-1]
    assert "Traceback" not in job.console() + job.output()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_gpu_tests_set_up_needs_no_network_where_the_packages_are_present(tmp_path):
    clone = tmp_path / "my clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}
    env = clean_environment(PYTHON=sys.executable, **offline)
    subprocess.run([clone / "scripts/setup.sh", "gpu"], env=env, check=True)
    doctor = subprocess.check_output(
        [clone / ".venv-gpu/bin/failslow", "doctor", "--json"], env=env
    )
    assert Path(json.loads(doctor)["probe_path"]).is_relative_to(clone)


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
