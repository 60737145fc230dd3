"""The files that a preloaded process has read, so that no worker starts from an old version."""

import os
import stat
import sys
from typing import Any

_stat = os.stat  # Taken before it is watched.


class FileStamps:
    def __init__(self, ignored: tuple[str, ...]) -> None:
        self._ignored = ignored
        self._stamps: dict[tuple[str, bool], tuple[int, ...] | None] = {}

    def add(self, path: Any, listed: bool = False) -> None:
        """What is in a folder counts only if it was `listed`."""
        if isinstance(path, str | bytes | os.PathLike):
            name = os.path.abspath(os.fsdecode(path))
            if (name, listed) not in self._stamps and not name.startswith(self._ignored):
                self._stamps[name, listed] = _stamp(name, listed)

    def add_modules(self) -> None:
        for module in list(sys.modules.values()):
            # Asking a lazy module for an attribute would import more.
            if issubclass(type(module), type(sys)):
                self.add(object.__getattribute__(module, "__dict__").get("__file__"))

    def changed(self) -> bool:
        return any(_stamp(*key) != stamp for key, stamp in self._stamps.items())


def _stamp(name: str, listed: bool) -> tuple[int, ...] | None:
    try:
        found = _stat(name)
    except (OSError, ValueError):
        return None
    return () if stat.S_ISDIR(found.st_mode) and not listed else (found.st_mtime_ns, found.st_size)
