"""Writes that a crash cannot leave half done, and reads that outlast a hiccup."""

import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from failslow.errors import UserError

_PATIENCE_SECONDS = 30

Result = TypeVar("Result")


def patiently(read: Callable[[], Result], warn: Callable[[OSError], None] | None = None) -> Result:
    """Try again for a while after an error that a file server's hiccup would explain."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return read()
        except OSError as error:
            final = isinstance(error, FileNotFoundError | NotADirectoryError | PermissionError)
            if final or time.monotonic() > deadline:
                raise
            if warn:
                warn(error)
                warn = None
        time.sleep(0.5)


def names_in(folder: Path) -> list[str]:
    """None in a missing folder. Unlike glob, it does not take an unreadable one for empty."""
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def numbers_in(folder: Path, pattern: str) -> list[int]:
    """The numbers that `pattern` captures in the names there, greatest first."""
    matches = (re.fullmatch(pattern, name) for name in names_in(folder))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: str | bytes, durable: bool = True) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_writable(folder: Path, flag: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Choose another folder with {flag}."
        ) from error
