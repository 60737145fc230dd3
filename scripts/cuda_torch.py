"""Print the PyTorch that pip should install for this machine's GPUs. Exit 1 if it has none.

It runs before anything is installed, so it asks the CUDA driver itself.
"""

import ctypes
import sys

# `===` passes over a CPU build of the same version, such as 2.13.0+cpu.
FOR_CUDA_13, FOR_CUDA_12 = "torch===2.13.0", "torch===2.10.0"
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_OLDEST_GPU_OF_CUDA_13 = (7, 5)


def requirement() -> str | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if (
        driver.cuInit(0)
        or driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, 0)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, 0)
    ):
        return None
    is_new = version.value >= 13000 and (major.value, minor.value) >= _OLDEST_GPU_OF_CUDA_13
    return FOR_CUDA_13 if is_new else FOR_CUDA_12


if __name__ == "__main__":
    if not (wanted := requirement()):
        sys.exit(1)
    print(wanted)
