"""Opens any input that holds step times, by what it contains and not by its name."""

import sys
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from failslow.analyze import trace
from failslow.analyze.delimited import HEADER_LINES, find_header, read_delimited
from failslow.analyze.megatron import MegatronLog
from failslow.analyze.run_folder import RunFolder, find_run
from failslow.analyze.source import Reading, Source
from failslow.analyze.table import Table
from failslow.analyze.text import chunks_of, read_lines
from failslow.errors import UserError

__all__ = ["Reading", "Source", "open_source"]


def open_source(path: str | Path) -> Source:
    """Open a log folder, a Megatron log, a CSV file or a Parquet trace. `-` is standard input."""
    try:
        if str(path) == "-":
            if sys.stdin is None or sys.stdin.isatty():
                raise UserError("Nothing is piped to standard input. Pipe a log in, or name one.")
            return _open_stream("standard input", chunks_of(sys.stdin.buffer), None)
        path = Path(path)
        if path.is_dir():
            return RunFolder(find_run(path))
        return _open_stream(str(path), _read(path), path if path.is_file() else None)
    except OSError as error:
        raise unreadable(error, path) from None


def unreadable(error: OSError, path: str | Path) -> UserError:
    return UserError(
        f"Cannot read {error.filename or path}: {error.strerror or error}. "
        "Check the path, its permissions, and the room in the temporary folder."
    )


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from chunks_of(file)


def _open_stream(name: str, chunks: Iterator[bytes], path: Path | None) -> Source:
    """`path` is given where the input can be read again."""
    first = next(chunks, b"")
    chunks = chain([first], chunks)
    if first.startswith(trace.MAGIC):
        table = Table(name)
        with path.open("rb") if path else tempfile.TemporaryFile() as file:
            if not path:
                file.writelines(chunks)
            trace.read_trace(table, file)
        return table
    notes: list[str] = []
    lines = read_lines(chunks, name, notes.append)
    head = list(islice(lines, HEADER_LINES))
    if not head:
        raise UserError(
            " ".join(
                [
                    f"{name} is empty. Check that it is the right log.",
                    *(f"{note}." for note in notes),
                ]
            )
        )
    if path and head[0].startswith("{") and '"time_ms"' in head[0]:
        return RunFolder(path.parent, path.name)

    def first_pass(source: Source) -> Iterator[str]:
        yield from chain(head, lines)
        for note in notes:
            source.note(note)

    if header := find_header([line[:4096] for line in head], name):
        table = Table(name)
        read_delimited(table, header, first_pass(table))
        return table
    if path:
        return MegatronLog(name, lambda log: read_lines(_read(path), name, log.note))
    return MegatronLog(name, first_pass)
