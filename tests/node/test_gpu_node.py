"""What a node does about GPUs, with doubles for NVML and the CUDA driver."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import clean_environment

READ_SENSORS = """
import json, os
from failslow.node.sensors import Sensors, visible_gpus
gpus = visible_gpus(os.environ)
print(json.dumps([Sensors(gpus).read(index) for index in range(len(gpus))]))
"""
ASK_DRIVER = """
import ctypes
from megatron_patches.standby import cuda_driver_initialised as initialised
answers = [initialised()]
driver = ctypes.CDLL("libcuda.so.1")
answers.append(initialised())
driver.cuInit(0)
print(answers + [initialised()])
"""
CUDA_DOUBLE = """
static int initialised;
int cuInit(unsigned flags) { initialised = 1; return flags != 0; }
int cuCtxGetCurrent(void **context) { *context = 0; return initialised ? 0 : 3; }
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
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

    def run(code, visible):
        env = clean_environment(LD_LIBRARY_PATH=str(folder), CUDA_VISIBLE_DEVICES=visible)
        return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)

    return run


@pytest.mark.parametrize(
    ("visible", "clocks"),
    [("0,1", [1980, 600]), ("1,0", [600, 1980]), ("GPU-hot", [600]), ("0,7,1", [1980]), ("", [])],
)
def test_each_local_rank_gets_its_own_gpus_readings(python, visible, clocks):
    readings = json.loads(python(READ_SENSORS, visible))
    assert [reading["gpu_clock_mhz"] for reading in readings] == clocks
    assert [reading["gpu_throttle"] for reading in readings] == [0x40 * (c == 600) for c in clocks]


def test_a_process_is_forked_only_until_the_driver_is_initialised(python):
    assert python(ASK_DRIVER, "").strip() == "[False, False, True]"
