"""The probe against NVIDIA's own libraries and header. With no GPU, every transfer is refused."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from failslow.probe.format import Op
from tests.probe import native
from tests.probe.rings import records

OLDEST, NEWEST = "nvidia-nccl-cu12==2.18.1", "nvidia-nccl-cu12==2.32.7"
CUDA_HEADERS = {
    "nvidia-cuda-runtime-cu12==12.8.90": "cuda_runtime",
    "nvidia-cuda-nvcc-cu12==12.8.93": "cuda_nvcc",
    "nvidia-cuda-cccl-cu12==12.8.90": "cuda_cccl",
}
RECORDED = {
    "failing_calls": [
        Op.ALL_REDUCE, Op.BROADCAST, Op.SEND, Op.RECV, Op.ALL_GATHER, Op.REDUCE_SCATTER, Op.REDUCE,
        Op.DESTROY, Op.ABORT,
    ],
    "groups": [Op.GROUP, Op.ALL_REDUCE, Op.GROUP, Op.GROUP, Op.GROUP],
    "creation": [Op.CREATE, Op.CREATE],
}  # fmt: skip

pytestmark = pytest.mark.timeout(1200)  # The first run downloads about 600 MB.


def library(release):
    return native.wheel(release) / "nccl/lib/libnccl.so.2"


def run(scenario, nccl, env):
    env = os.environ | env | {"NCCL_DOUBLE_LIBRARY": str(nccl), "NCCL_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.probe.scenarios", scenario]
    return json.loads(subprocess.check_output(command, env=env | {"RANK": "0"}, cwd=native.ROOT))


@pytest.mark.parametrize("release", [OLDEST, NEWEST])
@pytest.mark.parametrize("scenario", RECORDED)
def test_calls_return_the_same_and_are_recorded_once(scenario, release, tmp_path):
    results = run(scenario, library(release), {})
    assert run(scenario, library(release), native.probe_env(tmp_path)) == results
    seen = records(tmp_path, 0)
    assert seen["op"].tolist() == RECORDED[scenario]
    if scenario != "groups":
        assert seen["error"].tolist() == results
    assert not (tmp_path / "ncclprobe.log").exists()


def test_the_config_forms_are_recorded_once(tmp_path):
    results = run("newest_calls", library(NEWEST), {})
    assert run("newest_calls", library(NEWEST), native.probe_env(tmp_path)) == results
    assert records(tmp_path, 0)["op"].tolist() == list(range(Op.ALL_REDUCE, Op.SCATTER + 1))


def test_a_function_that_the_loaded_nccl_lacks_fails_and_is_reported_once(tmp_path):
    assert run("newest_calls", library(OLDEST), native.probe_env(tmp_path)) == [2] * 8
    assert (tmp_path / "ncclprobe.log").read_text().count("no loaded NCCL library has it") == 1


def test_a_renamed_copy_is_found(tmp_path):
    renamed = tmp_path / "libnccl-3f.so"
    renamed.write_bytes(native.double().read_bytes().replace(b"libnccl.so.2", b"libnccl-3f.s"))
    assert run("groups", renamed, native.probe_env(tmp_path)) == run("groups", renamed, {})
    assert not (tmp_path / "ncclprobe.log").exists()


@pytest.mark.parametrize("scenario", ["failing_calls", "groups"])
def test_the_double_answers_as_nccl_does(scenario):
    assert run(scenario, native.double(), {}) == run(scenario, library(NEWEST), {})


def check_types(source):
    """A wrapper that differs from its declaration in nccl.h, or has none, does not compile."""
    includes = [native.wheel(NEWEST) / "nccl/include"]
    includes += [native.wheel(name) / folder / "include" for name, folder in CUDA_HEADERS.items()]
    command = ["c++", "-std=c++17", "-fsyntax-only", "-DNCCLPROBE_REAL_HEADER"]
    command += ["-Werror=missing-declarations", *(f"-isystem{folder}" for folder in includes)]
    return subprocess.run([*command, source], capture_output=True, text=True)


def test_wrappers_have_the_types_in_the_real_header(tmp_path):
    sources = shutil.copytree(native.ROOT / "ncclprobe/src", tmp_path / "src")
    widths = {"Int8": 1, "Uint8": 1, "Int32": 4, "Uint32": 4, "Int64": 8, "Uint64": 8}
    widths |= {"Float16": 2, "Float32": 4, "Float64": 8, "Bfloat16": 2, "Float8e4m3": 1}
    both = sources / "both.cc"
    both.write_text(
        '#include "collectives.cc"\n#include "lifetime.cc"\n'
        "static_assert(ncclNumTypes == 12 && NCCL_SPLIT_NOCOLOR == kNoColor);\n"
        + "".join(f"static_assert(bytes_per_element(nccl{t}) == {n});" for t, n in widths.items())
    )
    checked = check_types(both)
    assert checked.returncode == 0, checked.stderr

    wrappers = sources / "collectives.cc"
    wrappers.write_text(wrappers.read_text().replace("int root", "long root"))
    assert "ncclBcast" in check_types(both).stderr


def test_every_function_that_takes_a_stream_or_makes_a_communicator_is_wrapped():
    header = (native.wheel(NEWEST) / "nccl/include/nccl.h").read_text()
    declared = re.findall(r"^ncclResult_t\s+(nccl\w+)\(([^;]*)\);", header, re.MULTILINE)
    wanted = {name for name, types in declared if re.search(r"cudaStream_t|ncclComm_t ?\*", types)}
    exported = subprocess.check_output(["nm", "-D", "--defined-only", native.probe()], text=True)
    assert wanted - set(exported.split()) == {"ncclPutSignal", "ncclSignal", "ncclWaitSignal"}
