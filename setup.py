"""Package layout, and the CMake build of the NCCL probe. The metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

PROBE_SOURCE = Path(__file__).resolve().parent / "ncclprobe"


class BuildProbe(build_ext):
    """The probe is a plain shared library. As an extension it reaches every kind of install."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        compilers = shlex.split(os.environ.get("CXX", ""))[:1] or ["c++", "g++", "clang++"]
        if not any(map(shutil.which, compilers)):
            raise CompileError(
                f"failslow needs a C++17 compiler to build its NCCL probe, and found no "
                f"{' or '.join(compilers)}. Install one (apt-get install g++ make), or set CXX."
            )
        if not shutil.which("cmake"):
            raise CompileError("failslow needs CMake to build its NCCL probe: pip install cmake")
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # A new folder each time: CMake's cache would name tools that pip has since removed.
        with tempfile.TemporaryDirectory() as folder:
            # A newer compiler's new warning must not stop an installation.
            configure = ["cmake", "-S", str(PROBE_SOURCE), "-B", folder, "-DNCCLPROBE_WERROR=OFF"]
            for command in (configure, ["cmake", "--build", folder]):
                if subprocess.run(command).returncode:
                    raise CompileError(
                        "failslow's NCCL probe did not build; CMake's output above says why. "
                        "It needs Linux, make and a C++17 compiler."
                    )
            shutil.copy(Path(folder) / target.name, target)


class PlatformWheel(bdist_wheel):
    """The probe does not use Python, so one wheel serves every Python on the platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=find_packages("supervisor") + find_packages(include=["megatron_patches*"]),
    package_dir={"failslow": "supervisor/failslow", "megatron_patches": "megatron_patches"},
    package_data={"": ["py.typed", "*.lua", "templates/*"]},
    ext_modules=[Extension("failslow.probe.libncclprobe", sources=[])],
    cmdclass={"build_ext": BuildProbe, "bdist_wheel": PlatformWheel},
)
