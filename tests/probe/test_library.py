"""The library as a file: what it needs, how it is packaged, and its threads under sanitizers."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.probe import native


def test_it_needs_only_the_c_library_and_exports_only_nccl_names():
    dynamic = subprocess.check_output(["readelf", "-d", native.probe()], text=True)
    needed = set(re.findall(r"NEEDED.*\[(lib[\w+]+)", dynamic))
    assert {"libc"} <= needed <= {"libc", "libdl", "libpthread", "libgcc_s"}
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", native.probe()], text=True)
    assert all(line.split()[-1].startswith("nccl") for line in symbols.splitlines())


def test_a_process_that_never_calls_nccl_leaves_no_trace(tmp_path, capfd):
    native.run_ranks(["-c", "import os; os.fork() and os.wait()"], 1, native.probe_env(tmp_path))
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_many_writers_are_clean_under_sanitizers(sanitizer, tmp_path):
    command = [native.build("stress", sanitizer=sanitizer) / "tests/stress"]
    # Older sanitizers cannot start under the wide address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed_addresses, "true"]).returncode == 0:
        command = fixed_addresses + command
    # The probe allocates nothing, and the leak check needs ptrace, which containers may forbid.
    env = {"RANK": "0", "NCCLPROBE_RING_DIR": str(tmp_path), "ASAN_OPTIONS": "detect_leaks=0"}
    run = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    assert len(list(tmp_path.iterdir())) == 1


def call_backend(hook, source, output, **env):
    code = f"from setuptools import build_meta; build_meta.{hook}({str(output)!r})"
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=source, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    source = folder / "source"
    for name in ("supervisor", "megatron_patches", "ncclprobe"):
        shutil.copytree(native.ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(native.ROOT / name, source)
    assert call_backend("build_sdist", source, folder).returncode == 0
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as contents:
        assert not [name for name in contents.getnames() if name.endswith(".so")]
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
    return folder / archive.name.removesuffix(".tar.gz")


def test_a_wheel_built_from_the_sdist_holds_the_probe(unpacked_sdist, tmp_path):
    built = call_backend("build_wheel", unpacked_sdist, tmp_path)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob(f"*-py3-none-linux_{platform.machine()}.whl")
    assert zipfile.ZipFile(wheel).read("failslow/probe/libncclprobe.so").startswith(b"\x7fELF")


def test_a_missing_compiler_is_named(unpacked_sdist, tmp_path):
    built = call_backend("build_wheel", unpacked_sdist, tmp_path, CXX="absent++")
    assert built.returncode == 1
    assert "needs a C++17 compiler" in built.stderr
    assert "Traceback" not in built.stderr
