"""The host's load, and each GPU's clock, temperature and throttle reasons."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

import psutil
import pynvml as nvml

_PERIOD_SECONDS = 2.0


def visible_gpus(environ: Mapping[str, str]) -> list[Any]:
    """NVML handles in the order of local ranks. NVML, unlike CUDA, is safe across a fork."""
    handles: list[Any] = []
    # CUDA, too, stops at the first entry that names no device.
    with contextlib.suppress(nvml.NVMLError):
        nvml.nvmlInit()
        listed = environ.get("CUDA_VISIBLE_DEVICES")
        everything = map(str, range(nvml.nvmlDeviceGetCount()))
        for name in everything if listed is None else map(str.strip, listed.split(",")):
            by_index = name.isdecimal()
            find = nvml.nvmlDeviceGetHandleByIndex if by_index else nvml.nvmlDeviceGetHandleByUUID
            handles.append(find(int(name) if by_index else name))
    return handles


class Sensors:
    def __init__(self, gpus: list[Any]) -> None:
        self._gpus = gpus
        self._read_at = 0.0
        self._host: dict[str, float] = {}
        self._by_gpu: list[dict[str, float]] = []
        psutil.cpu_percent()

    def read(self, local_rank: int) -> dict[str, float]:
        """By column of RANK_ROW."""
        if time.monotonic() - self._read_at > _PERIOD_SECONDS:
            self._read_at = time.monotonic()
            self._host = {
                "host_cpu_percent": psutil.cpu_percent(),
                "host_memory_percent": psutil.virtual_memory().percent,
            }
            self._by_gpu = [_read_gpu(handle) for handle in self._gpus]
        return self._host | (self._by_gpu[local_rank] if local_rank < len(self._by_gpu) else {})


def _read_gpu(handle: Any) -> dict[str, float]:
    # Drivers before 535 know the throttle reasons only by their older name.
    queries = (
        ("gpu_clock_mhz", nvml.nvmlDeviceGetClockInfo, (nvml.NVML_CLOCK_SM,)),
        ("gpu_temperature_c", nvml.nvmlDeviceGetTemperature, (nvml.NVML_TEMPERATURE_GPU,)),
        ("gpu_throttle", nvml.nvmlDeviceGetCurrentClocksEventReasons, ()),
        ("gpu_throttle", nvml.nvmlDeviceGetCurrentClocksThrottleReasons, ()),
    )
    values: dict[str, float] = {}
    for column, query, arguments in queries:
        if column not in values:
            with contextlib.suppress(nvml.NVMLError):
                values[column] = query(handle, *arguments)
    return values
