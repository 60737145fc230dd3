"""Which Megatron a script will import, told without importing it."""

import hashlib
import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from failslow.config.script import find_source, read_source

# The files that are hooked, and their digests in NVIDIA's tags and wheels of each release.
# A fork usually keeps the version that it began from, so only its code can tell it apart.
_HOOKED_FILES = (
    "training/training.py",
    "training/initialize.py",
    "training/arguments.py",
    "training/checkpointing.py",
    "core/pipeline_parallel/schedules.py",
)
_DIGESTS = {
    "0.16": ("02da9ac3772a69dc",),
    "0.17": ("c1951d897c7cf67a", "1b6cdea2e3002b3d"),
    "0.18": ("7366c8044b0bae8e", "4aa676b03b7c9f42"),
    "0.19": ("136d611d900550fc",),
    "0.20": ("26dcd7a9110862d5",),
    "0.21": ("27b2cec59d48e72d",),
}
TESTED_RELEASES = tuple(_DIGESTS)
TESTED_RANGE = f"{TESTED_RELEASES[0]} to {TESTED_RELEASES[-1]}"

_CHANGES_ITS_PATH = re.compile(rb"\bsys\.path\.(insert|append|extend)\b")
# Only a new interpreter applies the workers' PYTHONPATH and editable installs as they will.
# It runs no __init__.py of Megatron's, as those import torch.
_LOOK_UP = """
import json, runpy, sys
from importlib.util import find_spec, module_from_spec
sys.path[:0] = sys.argv[1:]
sys.modules["megatron"] = module_from_spec(find_spec("megatron"))
folder = find_spec("megatron.core").submodule_search_locations[0]
version = runpy.run_path(folder + "/package_info.py")["__version__"]
training = find_spec("megatron.training")
print(json.dumps([version, folder, bool(training and training.origin)]))
"""


@dataclass(frozen=True)
class Megatron:
    version: str
    folder: Path
    """The checkout, or the site-packages of a wheel."""
    has_training: bool


def release_of(version: str) -> str:
    """0.16.0rc0 and 0.16.1+abc are both 0.16."""
    found = re.match(r"\d+\.\d+", version)
    return found[0] if found else version


def why_untested(found: Megatron, calls_pretrain: bool) -> str | None:
    release = release_of(found.version)
    if release not in TESTED_RELEASES:
        return f"failslow is tested on {TESTED_RANGE}"
    if calls_pretrain and _digest(found.folder) not in _DIGESTS[release]:
        return f"its training loop differs from the releases of {release} that failslow knows"
    return None


def _digest(folder: Path) -> str | None:
    try:
        code = b"".join((folder / "megatron" / name).read_bytes() for name in _HOOKED_FILES)
    except OSError:
        return None
    return hashlib.sha256(code).hexdigest()[:16]


def find_megatron(script: Sequence[str], env: Mapping[str, str]) -> Megatron | None:
    """As for `python SCRIPT...` in `env`. No script stands for the bundled trainer."""
    homes = [Path.cwd() if name == "-m" else Path(name).resolve().parent for name in script[:1]]
    # Megatron would add the commit of whichever repository surrounds it.
    env = {**env, "NO_VCS_VERSION": "1"}
    command = [sys.executable, "-P", "-c", _LOOK_UP, *map(str, homes)]
    answer = subprocess.run(command, env=env, capture_output=True, text=True)
    if answer.returncode:
        return None
    version, core, has_training = json.loads(answer.stdout.splitlines()[-1])
    return Megatron(version, Path(core).parents[1], has_training)


def check_megatron(
    script: Sequence[str], env: Mapping[str, str], calls_pretrain: bool
) -> tuple[Literal["ok", "warning", "failed"], str]:
    """Whether the script's Megatron will do, and a line that names it."""
    found = find_megatron(script, env)
    text = f"{found.version} in {found.folder}" if found else "not installed"
    if script and _CHANGES_ITS_PATH.search(read_source(find_source(script))):
        return "warning", f"{text}, unless the script's change to sys.path finds another"
    if not found:
        needed = calls_pretrain or not script
        return ("failed", f"{text}. Run: pip install megatron-core") if needed else ("ok", text)
    if calls_pretrain and not found.has_training:
        fix = "Put a checkout of Megatron-LM beside the script or on PYTHONPATH"
        return "failed", f"{text}, which lacks megatron.training. {fix}"
    if why := why_untested(found, calls_pretrain):
        return "warning", f"{text}, which is untested: {why}"
    return "ok", text
