"""Keep one rank's write error from breaking off a save that all ranks make together.

Megatron shares errors in writing the shards among the ranks, but not those of the small files
around them. The rank that raised one would leave its peers in a collective, and the job would lose
the state that it was saving. So these are noted, the save runs to its end, and then it fails.
"""

import builtins
import contextlib
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from megatron.core.dist_checkpointing import serialization
from torch.distributed.checkpoint import CheckpointException, FileSystemWriter

from megatron_patches.patching.functions import returning

Function = Callable[..., Any]

_SAVERS = ("megatron.training.checkpointing", "megatron.bridge.training.checkpointing")


@contextlib.contextmanager
def noted(folder: Path) -> Iterator[list[str]]:
    """Yields the list of what went wrong in writing below `folder`."""
    problems: list[str] = []
    process = os.getpid()

    def inside(path: Any, *_: Any, **__: Any) -> bool:
        return isinstance(path, str | Path) and Path(path).is_relative_to(folder)

    def guard(original: Function, applies: Function, instead: Function) -> Function:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except (OSError, RuntimeError) as error:
                # What a forked writer noted would never be seen.
                if os.getpid() != process or not applies(*args, **kwargs):
                    raise
                problems.append(str(error))
                return instead(*args, **kwargs)

        return guarded

    def text_file(path: Any, mode: str = "r", *_: Any, **__: Any) -> bool:
        return mode == "w" and inside(path)

    always, nothing = returning(True), returning(None)
    places: list[tuple[Any, str, Function, Function]] = [
        (os, "makedirs", inside, nothing),
        (os, "listdir", inside, lambda *_: []),
        (builtins, "open", text_file, lambda *_, **__: io.StringIO()),
        (torch, "save", lambda _, f, *__, **___: inside(f), nothing),
        (serialization, "save_config", always, nothing),
        (FileSystemWriter, "prepare_local_plan", always, lambda _, plan: plan),
        (FileSystemWriter, "finish", always, nothing),
        (shutil, "copy", inside, nothing),
        *((sys.modules.get(name), "save_tokenizer_assets", always, nothing) for name in _SAVERS),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, applies, instead in places:
            if original := getattr(owner, name, None):
                patched = guard(original, applies, instead)
                patches.enter_context(mock.patch.object(owner, name, patched))
        try:
            yield problems
        except CheckpointException as error:
            problems.append(str(error).strip().splitlines()[-1])
