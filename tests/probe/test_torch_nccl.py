"""PyTorch's real ProcessGroupNCCL through the probe: over doubles, and on real GPUs.

The cuda_abi tests run their workers in .venv-cuda if there is one, else in this environment.
"""

import importlib.util
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from failslow.measure.step import Clock
from failslow.probe.format import Op
from failslow.probe.monitor import CallMonitor
from failslow.topology.layout import Topology
from tests.probe import native
from tests.probe.rings import communicators, records

HERE = Path(__file__).parent
# What torch imports from NCCL and the probe leaves alone: queries, memory and one-sided calls.
UNWRAPPED = re.compile(
    r"nccl(Get\w+|CommGet\w+|CommCount|CommUserRank|CommMemStats|Comm(Window)?(Register|Deregister)"
    r"|DevComm\w+|Win\w+|Mem\w+|RedOp\w+|\w*Signal)"
)


def symbols(which, *libraries):
    listing = subprocess.check_output(["nm", "-D", f"--{which}-only", *libraries], text=True)
    return set(re.findall(r" [A-Z] (\w+)", listing))


def check_calls(folder, start):
    known = communicators(folder, Topology(dp=2))
    for rank in (0, 1):
        seen = records(folder, rank)
        assert not seen["error"].any()
        calls = seen[seen["op"] < Op.GROUP]
        assert calls[["op", "bytes"]].tolist() == [
            (Op.ALL_REDUCE, 4), (Op.ALL_REDUCE, 8), (Op.BROADCAST, 12), (Op.ALL_GATHER, 16),
            (Op.REDUCE_SCATTER, 20), (Op.ALL_TO_ALL, 24), (Op.REDUCE_SCATTER, 28),
            (Op.REDUCE_SCATTER, 32), (Op.SEND, 36), (Op.RECV, 36), (Op.SEND + rank, 40),
        ]  # fmt: skip
        # With a lazy start, the lone transfer gets a communicator of its own.
        used = set(calls["communicator"].tolist())
        assert len(used) == (2 if start == "eager" else 3)
        assert {known[identity].ranks for identity in used} == {(0, 1)}
        assert set(seen[seen["op"] == Op.DESTROY]["communicator"].tolist()) == used


@pytest.fixture(scope="module")
def cuda_torch():
    """The interpreter that has a CUDA build of torch, and its site-packages."""
    environment = native.ROOT / ".venv-cuda"
    if environment.exists():
        return environment / "bin/python", next(environment.glob("lib/*/site-packages"))
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    assert (packages / "torch/lib/libtorch_cuda.so").exists(), "run: make test-cuda-abi"
    return sys.executable, packages


@pytest.fixture(scope="module")
def cuda_double(cuda_torch, tmp_path_factory):
    folder, packages = tmp_path_factory.mktemp("cuda"), cuda_torch[1]
    imported = symbols("undefined", *(packages / "torch/lib").glob("lib*.so"))
    missing = imported - symbols("defined", native.double())
    stubs = [name for name in missing if re.match(r"(cuda|nccl)[A-Z]", name)]
    (folder / "stubs.c").write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in stubs)
    )
    headers = next(packages.glob("nvidia/*/include/driver_types.h")).parent
    compiler = native.wheel("nvidia-cuda-nvcc-cu12==12.8.93") / "cuda_nvcc/include"
    sources = [native.ROOT / "ncclprobe/tests/cudart_double.c", folder / "stubs.c"]
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    includes = [f"-isystem{headers}", f"-isystem{compiler}"]
    subprocess.run(["cc", *flags, *includes, *sources, "-o", folder / "libcuda.so.1"], check=True)
    return folder / "libcuda.so.1"


@pytest.mark.cuda_abi
@pytest.mark.parametrize("start", ["eager", "lazy"])
def test_process_group_nccl_over_doubles(start, cuda_torch, cuda_double, tmp_path):
    env = native.probe_env(tmp_path) | native.double_env(tmp_path)
    # torch loads its own NCCL by path, so only preloading puts the double before it.
    env["LD_PRELOAD"] += f":{native.double()}:{cuda_double}"
    native.run_ranks([HERE / "torch_nccl_worker.py", tmp_path, start], 2, env, cuda_torch[0])
    check_calls(tmp_path, start)


@pytest.mark.cuda_abi
def test_what_torch_imports_is_wrapped_or_known_not_to_matter(cuda_torch):
    imported = symbols("undefined", cuda_torch[1] / "torch/lib/libtorch_cuda.so")
    left = {name for name in imported - symbols("defined", native.probe()) if name[:4] == "nccl"}
    assert "ncclGetVersion" in left
    assert not [name for name in left if not UNWRAPPED.fullmatch(name)]


@pytest.mark.cuda_abi
def test_the_nccl_that_torch_loads_is_found(cuda_torch, tmp_path):
    code = "import ctypes, torch; probe = ctypes.CDLL(None); "
    code += "assert probe.ncclGroupStart() == probe.ncclGroupEnd() == 0"
    native.run_ranks(["-c", code], 1, native.probe_env(tmp_path), cuda_torch[0])
    assert records(tmp_path, 0)["op"].tolist() == [Op.GROUP]


def require_gpu(nccl=(2, 18)):
    import torch

    if not torch.cuda.device_count() or torch.cuda.nccl.version() < nccl:
        pytest.skip(f"needs a GPU and NCCL {nccl[0]}.{nccl[1]}")


def sharing(count):
    """What --share-gpu sets, if there are too few GPUs for `count` ranks."""
    import torch

    sockets = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    return sockets if torch.cuda.device_count() < count else {}


def run_on_gpus(scenario, count, folder, device_timing=False):
    env = native.probe_env(folder, device_timing) | {"PYTHONPATH": os.fspath(native.ROOT)}
    native.run_ranks([HERE / "gpu_worker.py", folder, scenario], count, env | sharing(count))


@pytest.mark.gpu
@pytest.mark.parametrize("device_timing", [False, True])
def test_one_gpu_computes_the_same_and_its_calls_are_recorded(device_timing, tmp_path):
    require_gpu((2, 27) if device_timing else (2, 18))
    run_on_gpus("sums", 1, tmp_path, device_timing)
    monitor = CallMonitor(tmp_path)
    rows = monitor.take(0, time.monotonic_ns())
    assert rows[["calls", "bytes"]].tolist() == [(20, 20 * 4096)]
    # NCCL's call of the plugin's init makes a lane, though one rank's collectives run no kernel.
    assert any(p.clock == Clock.DEVICE for p in monitor.positions()) == device_timing


@pytest.mark.gpu
def test_one_gpu_can_capture_and_replay_a_graph(tmp_path):
    require_gpu()
    run_on_gpus("graph", 1, tmp_path, device_timing=True)
    assert CallMonitor(tmp_path).take(0, time.monotonic_ns())["calls"].tolist() == [2]


@pytest.mark.gpu
@pytest.mark.parametrize("start", ["eager", "lazy"])
def test_two_gpus_make_the_calls_that_the_doubles_see(start, tmp_path):
    require_gpu((2, 28))
    native.run_ranks(
        [HERE / "torch_nccl_worker.py", tmp_path, start], 2, native.probe_env(tmp_path) | sharing(2)
    )
    check_calls(tmp_path, start)


@pytest.mark.gpu
def test_of_two_gpus_the_late_one_has_the_shorter_kernel(tmp_path):
    require_gpu((2, 27))
    run_on_gpus("late", 2, tmp_path, device_timing=True)
    monitor = CallMonitor(tmp_path)
    rows = [monitor.take(rank, time.monotonic_ns()) for rank in (0, 1)]
    (early,), (late,) = (each[each["clock"] == Clock.DEVICE] for each in rows)
    assert early["calls"] == late["calls"] == 10
    # On one card, a kernel's time includes the other rank's turns.
    assert early["total_ms"] > (1 if sharing(2) else 5) * late["total_ms"]
