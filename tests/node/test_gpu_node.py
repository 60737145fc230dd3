"""What a node does about GPUs, with doubles for NVML and the CUDA driver."""

import functools
import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
import yaml
from packaging.requirements import Requirement

from failslow.errors import UserError
from failslow.node.telemetry import sensors
from tests.harness import BIN, clean_environment, free_port

READ_SENSORS = """
import json, os
from failslow.node.telemetry.sensors import Sensors, visible_gpus
gpus = visible_gpus(os.environ)
print(json.dumps([Sensors(gpus).read(index) for index in range(4)]))
"""
READ_UNDER_A_LOCK = """
import os, pathlib, signal, time
from failslow.node.telemetry import sensors
signal.alarm(120)
sensors._PERIOD_SECONDS = 0.001
node, lock = sensors.Sensors(sensors.visible_gpus(os.environ)), pathlib.Path("locked")
lock.touch()
while not os.path.exists("waiting"):
    node.read(0)
print(node.read(1)["gpu_clock_mhz"])
sensors._STALE_SECONDS = 0.01
while "gpu_clock_mhz" in node.read(1):
    time.sleep(0.001)
print(*node.read(1))
lock.unlink()
while "gpu_clock_mhz" not in node.read(1):
    time.sleep(0.001)
"""
ASK_DRIVER = """
import ctypes
from megatron_patches.entry.standby import cuda_driver_initialised as initialised
answers = [initialised()]
driver = ctypes.CDLL("libcuda.so.1")
answers.append(initialised())
driver.cuInit(0)
print(answers + [initialised()])
"""
CUDA_DOUBLE = """
#include <stdlib.h>
static int initialised;
static int setting(const char *name, int usual) {
  return getenv(name) ? atoi(getenv(name)) : usual;
}
int cuInit(unsigned flags) {
  initialised = 1;
  return flags || !setting("DOUBLE_GPUS", 2) || setting("DOUBLE_INIT_ERROR", 0);
}
int cuCtxGetCurrent(void **context) { *context = 0; return initialised ? 0 : 3; }
int cuDriverGetVersion(int *version) { *version = setting("DOUBLE_CUDA", 13000); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? setting("DOUBLE_CAPABILITY", 9) : 0;
  return device;
}
"""
SAVE_ENVIRONMENT = "import json, os; json.dump(dict(os.environ), open(os.environ['RANK'], 'w'))"
ROOT = Path(__file__).parents[2]
DRIVER_NOT_LOADED, VERSION_MISMATCH = 9, 18


@pytest.fixture(scope="module")
def drivers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    sources = {
        "nvidia-ml": (Path(__file__).parent / "nvml_double.c").read_text(),
        "cuda": CUDA_DOUBLE,
    }
    for name, source in sources.items():
        library = f"lib{name}.so.1"
        flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", f"-Wl,-soname,{library}"]
        subprocess.run(
            ["cc", *flags, "-o", folder / library, "-xc", "-"], input=source, text=True, check=True
        )
    return folder


@pytest.fixture
def on_node(drivers, tmp_path):
    """Runs a command. Other keywords than `visible` set up the doubles."""

    def run(*command, visible=None, **doubles):
        env = clean_environment(LD_LIBRARY_PATH=str(drivers), CUDA_VISIBLE_DEVICES=visible)
        env |= {f"DOUBLE_{name.upper()}": str(value) for name, value in doubles.items()}
        env = {name: value for name, value in env.items() if value is not None}
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("visible", "clocks"),
    [
        ("0,1", [1980, 600, 1980, 600]),
        ("1,0", [600, 1980, 600, 1980]),
        ("GPU-hot", [600] * 4),
        ("GPU-h,GPU-co", [600, 1980, 600, 1980]),
        ("0,-1,1", [1980] * 4),
        ("", [None] * 4),
    ],
)
def test_each_local_rank_gets_its_own_gpus_readings(on_node, visible, clocks):
    readings = json.loads(on_node(sys.executable, "-c", READ_SENSORS, visible=visible).stdout)
    assert [reading.get("gpu_clock_mhz") for reading in readings] == clocks
    assert [reading.get("gpu_throttle") == 0x40 for reading in readings] == [
        clock == 600 for clock in clocks
    ]


def test_a_stuck_driver_holds_no_reading_up_and_its_last_values_grow_stale(on_node):
    done = on_node(sys.executable, "-c", READ_UNDER_A_LOCK)
    assert done.stdout.split() == ["600", "host_cpu_percent", "host_memory_percent"]
    assert done.returncode == 0


@pytest.mark.parametrize(("capability", "connections"), [(9, "1"), (10, None)])
def test_one_connection_is_set_only_before_blackwell(on_node, tmp_path, capability, connections):
    (tmp_path / "train.py").write_text("from megatron.training import pretrain")
    command = (BIN / "failslow-run", "--tp", "2", "--pp", "1", "--dry-run", "--", "train.py")
    shown = yaml.safe_load(on_node(*command, capability=capability).stdout)
    assert shown["environment"].get("CUDA_DEVICE_MAX_CONNECTIONS") == connections


def test_a_gpu_has_the_index_that_nvidia_smi_shows_and_its_bus_id(on_node):
    script = f"{READ_SENSORS}print(Sensors(gpus).addresses)"
    addresses = on_node(sys.executable, "-c", script, visible="1,0").stdout.splitlines()[-1]
    assert addresses == "((1, '00000000:3A:00.0'), (0, '00000000:1D:00.0'))"


def test_a_process_is_forked_only_until_the_driver_is_initialised(on_node):
    assert on_node(sys.executable, "-c", ASK_DRIVER).stdout.strip() == "[False, False, True]"


@pytest.mark.parametrize(
    ("node", "words"),
    [
        ({"lost_gpu": 1}, "GPU 1: GPU is lost"),
        ({"init_error": VERSION_MISMATCH}, "version mismatch"),
        ({"init_error": DRIVER_NOT_LOADED}, "Driver Not Loaded"),
        ({"visible": "0,7,1"}, "names 7, which matches none of the 2"),
        ({"visible": "GPU-"}, "names GPU-, which matches 2 of the 2"),
        ({"visible": "1,GPU-hot"}, "names a GPU twice"),
    ],
)
def test_a_gpu_that_cannot_be_reached_is_refused_by_name(on_node, node, words):
    done = on_node(BIN / "failslow-run", "--tp", "1", "--pp", "1", "--dry-run", **node)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(("visible", "flags"), [(None, ["--device=cpu"]), ("", []), ("-1", [])])
def test_a_job_that_wants_no_gpu_runs_despite_a_broken_driver(on_node, visible, flags):
    command = (BIN / "failslow-run", "--dry-run", *flags)
    done = on_node(*command, visible=visible, init_error=VERSION_MISMATCH)
    assert yaml.safe_load(done.stdout)["device"] == "cpu"


def test_a_missing_nvml_means_the_cpu_only_if_there_is_no_driver(monkeypatch, tmp_path):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    monkeypatch.setattr(sensors, "_DRIVER_DEVICE", tmp_path / "nvidiactl")
    assert sensors.visible_gpus({"CUDA_VISIBLE_DEVICES": "0"}) == []
    (tmp_path / "nvidiactl").touch()
    with pytest.raises(UserError, match="Library Not Found"):
        sensors.visible_gpus({})


def test_doctor_names_a_lost_gpu(on_node):
    done = on_node(BIN / "failslow", "doctor", lost_gpu=1)
    assert done.returncode == 1 and re.search(r"failed +gpus .*GPU is lost", done.stdout)


@pytest.mark.skipif("+cpu" not in importlib.metadata.version("torch"), reason="needs a CPU torch")
def test_a_cpu_build_of_torch_is_refused_for_gpus(on_node):
    done = on_node(BIN / "failslow-run", "--share-gpu", "--redis-port", str(free_port()))
    assert done.returncode == 2 and "Install a CUDA build" in done.stderr
    assert re.search(r"failed +torch .*CPU build", on_node(BIN / "failslow", "doctor").stdout)


def test_ranks_that_share_gpus_take_them_in_turn_as_separate_hosts(supervisor, drivers, tmp_path):
    (tmp_path / "script.py").write_text(SAVE_ENVIRONMENT)
    env = {"LD_LIBRARY_PATH": str(drivers), "CUDA_VISIBLE_DEVICES": "0,1", "NCCL_HOSTID": "one"}
    job = supervisor("--share-gpu", "--nproc-per-node", 3, "--", tmp_path / "script.py", env=env)
    job.finish()
    ranks = [json.loads((job.folder / rank).read_text()) for rank in "012"]
    assert [rank["LOCAL_RANK"] for rank in ranks] == ["0", "1", "0"]
    assert len({rank["NCCL_HOSTID"] for rank in ranks}) == 3
    names = ("NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_NVLS_ENABLE", "LOCAL_WORLD_SIZE")
    assert all([rank[name] for name in names] == ["lo", "1", "0", "3"] for rank in ranks)
    assert "timings say nothing about the hardware" in job.console()
    assert json.loads((job.run_folder / "run.json").read_text())["shared_gpus"] == 2


@pytest.fixture
def make_run(on_node, tmp_path):
    """`make run` in a clone whose installing is only noted."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "scripts/setup.sh").write_text('#!/bin/sh\necho "$1" >installed\n')
    for name in (".venv", ".venv-gpu"):
        (tmp_path / name).symlink_to(BIN.parent)
    return functools.partial(on_node, "make", "--silent", "run", "ARGS=--dry-run")


@pytest.mark.parametrize(
    ("gpus", "preset", "devices"),
    [(0, "cpu", "0123"), (1, "small", "0000"), (3, "small", "0120"), (6, "gpu", "0123")],
)
def test_make_run_fits_the_job_to_the_gpus(make_run, tmp_path, gpus, preset, devices):
    shown = yaml.safe_load(make_run(gpus=gpus).stdout)
    assert (shown["device"], shown["trainer"]["preset"]) == ("cuda" if gpus else "cpu", preset)
    assert "".join(rank["LOCAL_RANK"] for rank in shown["ranks"]) == devices
    assert ("NCCL_IB_DISABLE" in shown["environment"]) == (preset == "small")
    assert (tmp_path / "installed").read_text().strip() == ("gpu-run" if gpus else "run")


def test_make_run_does_not_hide_a_broken_driver(make_run):
    done = make_run(init_error=VERSION_MISMATCH)
    assert done.returncode and "version mismatch" in done.stderr


@pytest.mark.parametrize(
    ("node", "version"),
    [({}, "2.13.0"), ({"cuda": 12080}, "2.10.0"), ({"capability": 7}, "2.10.0")],
)
def test_the_torch_to_install_is_a_cuda_build_that_fits(on_node, node, version):
    wanted = Requirement(
        on_node(sys.executable, ROOT / "scripts/cuda_torch.py", **node).stdout.strip()
    )
    assert version in wanted.specifier and f"{version}+cpu" not in wanted.specifier
