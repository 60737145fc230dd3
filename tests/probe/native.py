"""Building the probe and its doubles, fetching real NCCL, and starting ranks. All go in .tools/."""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
DOUBLE_JOB = Path(__file__).with_name("double_job.py")


@contextlib.contextmanager
def _only_one_at_a_time(name):
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@functools.cache
def build(*targets, sanitizer=""):
    """The build folder, with these CMake targets up to date."""
    # CMake refuses a cache that was made for a checkout at another path.
    name = f"ncclprobe-{sanitizer or 'plain'}-{hashlib.sha1(bytes(ROOT)).hexdigest()[:8]}"
    folder = TOOLS / name.replace(",", "-")
    options = ["-DNCCLPROBE_TESTS=ON", f"-DNCCLPROBE_SANITIZER={sanitizer}"]
    with _only_one_at_a_time(folder.name):
        for command in (
            ["cmake", "-S", ROOT / "ncclprobe", "-B", folder, *options],
            ["cmake", "--build", folder, "--parallel", "2", "--target", *targets],
        ):
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder


def probe():
    return build("ncclprobe") / "libncclprobe.so"


def double():
    return build("nccl_double") / "double/libnccl.so.2"


def wheel(requirement):
    """The `nvidia` folder of one of NVIDIA's wheels, which is downloaded only once."""
    folder = TOOLS / requirement.replace("==", "-")
    with _only_one_at_a_time(folder.name):
        if not folder.exists():
            partial = folder.with_name(folder.name + ".partial")
            shutil.rmtree(partial, ignore_errors=True)
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            subprocess.run([*install, partial, requirement], check=True)
            partial.rename(folder)
    return folder / "nvidia"


def double_env(folder):
    """What double_job.py needs, beyond what the supervisor gives a worker."""
    return {"NCCL_DOUBLE_LIBRARY": str(double()), "NCCL_DOUBLE_WORLD": str(folder / "world")}


def probe_env(folder, device_timing=False):
    """What the supervisor gives a worker for the probe. The rings go in `folder`."""
    return {
        "LD_PRELOAD": str(probe()),
        "NCCLPROBE_RING_DIR": str(folder),
        "NCCLPROBE_LOG_PATH": str(folder / "ncclprobe.log"),
        **({"NCCL_PROFILER_PLUGIN": str(probe())} if device_timing else {}),
    }


@contextlib.contextmanager
def ranks(arguments, world_size, env, python=sys.executable, **options):
    """Starts `python *arguments` for each rank, and kills those that are left at the end."""
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(world_size):
            identity = {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
            if "NCCL_NVLS_ENABLE" in env:  # The ranks share a GPU.
                identity["NCCL_HOSTID"] = f"rank-{rank}"
            command = [python, *map(str, arguments)]
            process = subprocess.Popen(
                command, env=os.environ | env | identity, cwd=ROOT, **options
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def run_ranks(arguments, world_size, env, python=sys.executable):
    with ranks(arguments, world_size, env, python) as processes:
        assert [process.wait(timeout=240) for process in processes] == [0] * world_size
