"""Per-rank measurements in a log folder, in a file of bounded size.

`ranks.bin` is a header and then one record for each kept step. A record holds the columns that
were measured, one after another. When the file is full, every other record is dropped and steps
are kept half as often, so the file always spans the whole run.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from failslow.errors import UserError
from failslow.measure.step import Step, rank_rows

FILE_NAME = "ranks.bin"
_MAGIC, _VERSION = b"failslow-ranks\n", 1
# The magic, the version, and how many steps pass for each that is kept.
_HEADER = struct.Struct(f"<{len(_MAGIC)}sHQ")
# A checksum of the rest, the body's size, the generation, the step, the ranks, a mask of columns.
_RECORD = struct.Struct("<IIqqII")
# The order is part of the format: add to the end only. Every column is four bytes wide.
_COLUMNS = (
    "rank",
    "compute_ms",
    "forward_ms",
    "backward_ms",
    "layer_ms",
    "optimizer_ms",
    "data_ms",
    "wait_ms",
    "tokens",
    "memory_used_mb",
    "memory_free_mb",
    "cpu_wait_ms",
    "host_cpu_percent",
    "host_memory_percent",
    "gpu_clock_mhz",
    "gpu_temperature_c",
    "gpu_throttle",
    "host_ms",
    "sampled_step_ms",
    "dense_mlp_ms",
    "expert_mlp_ms",
    "gc_ms",
    "attention_ms",
    "latent_attention_ms",
    "sparse_attention_ms",
    "mamba_ms",
    "gated_delta_ms",
)


class RankSample(NamedTuple):
    generation: int
    step: int
    ranks: np.ndarray
    """RANK_ROW records."""


def _encode(step: Step, rows: np.ndarray) -> bytes:
    kept = [index for index, name in enumerate(_COLUMNS) if not np.isnan(rows[name]).all()]
    body = b"".join(rows[_COLUMNS[index]].tobytes() for index in kept)
    mask = sum(1 << index for index in kept)
    record = _RECORD.pack(0, len(body), step.generation, step.step, len(rows), mask)[4:] + body
    return struct.pack("<I", zlib.crc32(record)) + record


def _records(file: BinaryIO) -> Iterator[bytes]:
    """The whole records from here on, up to the first that is torn."""
    while len(head := file.read(_RECORD.size)) == _RECORD.size:
        checksum, size, _, _, count, mask = _RECORD.unpack(head)
        if size != 4 * count * mask.bit_count():
            return
        record = head + file.read(size)
        if zlib.crc32(memoryview(record)[4:]) != checksum:
            return
        yield record


def _read_header(file: BinaryIO) -> tuple[int, int] | None:
    """The version and the stride."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        return None
    return _HEADER.unpack(header)[1:]


def read_rank_history(folder: Path) -> Iterator[RankSample]:
    """The kept steps in the order that they ran; none if the folder has no history."""
    path = folder / FILE_NAME
    if not path.is_file():
        return
    with path.open("rb") as file:
        header = _read_header(file)
        if header is None:
            return
        if header[0] > _VERSION:
            raise UserError(f"{path} has format {header[0]}. Upgrade failslow to read it.")
        for record in _records(file):
            _, _, generation, step, count, mask = _RECORD.unpack_from(record)
            rows = rank_rows(count)
            names = [name for index, name in enumerate(_COLUMNS) if mask >> index & 1]
            for place, name in enumerate(names):
                offset = _RECORD.size + 4 * count * place
                rows[name] = np.frombuffer(record, rows.dtype[name], count, offset)
            yield RankSample(generation, step, rows)


class RankHistory:
    """The writer. A step that cannot be written is dropped, since watching must not harm a job."""

    def __init__(self, folder: Path, limit_bytes: int = 64 * 2**20) -> None:
        self._path = folder / FILE_NAME
        self._limit = limit_bytes
        self._file: BinaryIO | None = None
        self._size = 0
        self._stride = 1
        self._until_next = 0
        self._has_compute = False
        self._closed = False

    def add(self, step: Step) -> None:
        if self._closed or step.ranks is None or not len(step.ranks):
            return
        self._until_next -= 1
        if self._until_next > 0:
            return
        # Where compute times are sampled, wait for a step that has them.
        has_compute = not np.isnan(step.ranks["compute_ms"]).all()
        self._has_compute |= has_compute
        if self._has_compute and not has_compute:
            return
        try:
            self._append(_encode(step, step.ranks))
        except OSError:
            self._release()
        self._until_next = self._stride

    def close(self) -> None:
        self._closed = True
        self._release()

    def _release(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._file = None

    def _append(self, record: bytes) -> None:
        if _HEADER.size + 2 * len(record) > self._limit:
            return
        if self._file is None:
            self._open()
        if self._file and self._size + len(record) > self._limit:
            self._halve()
        if self._file and self._size + len(record) <= self._limit:
            self._file.write(record)
            self._file.flush()
            self._size += len(record)

    def _open(self) -> None:
        """Go on after the last whole record."""
        self._path.touch()
        file = self._file = self._path.open("r+b")
        header = _read_header(file)
        if header and header[0] != _VERSION:
            self.close()
            return
        self._size = _HEADER.size
        if header:
            self._stride = max(1, header[1])
            self._size += sum(map(len, _records(file)))
        else:
            file.seek(0)
            file.write(_HEADER.pack(_MAGIC, _VERSION, self._stride))
        file.seek(self._size)
        file.truncate()

    def _halve(self) -> None:
        # Readers keep the old file until they are done, and a kill leaves one file or the other.
        thinned = self._path.with_suffix(".tmp")
        try:
            with self._path.open("rb") as old, thinned.open("wb") as new:
                old.seek(_HEADER.size)
                new.write(_HEADER.pack(_MAGIC, _VERSION, 2 * self._stride))
                new.writelines(islice(_records(old), 0, None, 2))
                size = new.tell()
            os.replace(thinned, self._path)
        finally:
            thinned.unlink(missing_ok=True)
        self._release()
        self._file = self._path.open("ab")
        self._size, self._stride = size, 2 * self._stride
