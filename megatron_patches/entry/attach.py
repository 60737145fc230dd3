"""Arrange for a script's rank to get its hooks, once the script has imported what they need."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

from megatron_patches.adapters import megatron_lm
from megatron_patches.entry import adapters
from megatron_patches.patching.import_hook import after_import


def read_job() -> dict[str, Any]:
    """As plain JSON: the typed form would import numpy before the script has set it up."""
    with open(os.environ["FAILSLOW_ASSIGNMENT"], "rb") as file:
        return json.load(file)["job"]


def runs_script(script: Sequence[str], command: Sequence[str]) -> bool:
    """False for a launcher and for its helper processes."""
    words = list(command[2:] if command[1:2] == ["-u"] else command[1:])
    name = list(script[: 2 if script[0] == "-m" else 1])
    return words[: len(name)] == name


def prepare(job: dict[str, Any]) -> None:
    after_import("torch", adapters.install_pytorch)
    after_import("megatron.training", megatron_lm.install)
    if job["kind"] == "megatron":
        _preload_megatron(job["script"], job["device"])


def _preload_megatron(script: Sequence[str], device: str) -> None:
    # Python has not yet put the script's folder on the path, and Megatron-LM may lie there.
    home = os.getcwd() if script[0] == "-m" else os.path.dirname(os.path.realpath(script[0]))
    sys.path.insert(0, home)
    try:
        adapters.preload_megatron_lm(device)
    finally:
        sys.path.remove(home)
