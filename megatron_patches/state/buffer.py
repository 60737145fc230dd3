"""A file in the node's memory, mapped and pinned, that outlives its process.

Memory is taken and given back in pieces. In one call, the kernel would stop this process's other
threads for half a second a GB, and the driver those of every process on the node.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from failslow.storage import snapshots
from megatron_patches.state.captures import outside_captures

_FILLED_AT_ONCE = 4 << 20
_PINNED_AT_ONCE = 64 << 20
_MADV_POPULATE_READ = 22
# Unlike that of `mmap`, it lets go of Python's lock.
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


class Buffer:
    def __init__(self, path: Path, gpu: int | None = None) -> None:
        self.path, self._gpu = path, gpu
        self.content = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pinned: list[int] = []

    def reserve(self, size: int) -> None:
        """Getting fresh memory takes far longer than filling it. What the file holds stays.

        Raises OSError where there is no room, and is then as it was.
        """
        if size > len(self.content):
            with self._opened() as descriptor:
                _grow(descriptor, size)
                self._map(descriptor, size)

    def resize(self, size: int) -> None:
        """As `reserve`, but the file also shrinks. A part that is cut short is withdrawn."""
        if not size:
            return self.delete()
        if (part := snapshots.read_part(self.path)) and part.size > size:
            snapshots.withdraw(self.path)
        with self._opened() as descriptor:
            _grow(descriptor, size)
            if size != len(self.content):
                self._map(descriptor, size)
            _shrink(descriptor, size)

    def delete(self) -> None:
        snapshots.withdraw(self.path)
        self._unmap()
        self.path.unlink(missing_ok=True)

    @staticmethod
    def pieces(start: int, end: int) -> Iterator[tuple[int, int]]:
        """These offsets, cut so that no copy spans two pinned pieces, which CUDA refuses."""
        cuts = range(start - start % _PINNED_AT_ONCE + _PINNED_AT_ONCE, end, _PINNED_AT_ONCE)
        return itertools.pairwise([start, *cuts, end])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        self.path.parent.mkdir(exist_ok=True)
        descriptor = os.open(self.path, os.O_CREAT | os.O_RDWR, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _map(self, descriptor: int, size: int) -> None:
        mapping = mmap.mmap(descriptor, size)
        # A loader's processes would keep the memory after this rank has let it go.
        mapping.madvise(mmap.MADV_DONTFORK)
        self._unmap()
        self.content = torch.frombuffer(mapping, dtype=torch.uint8)
        for piece in self.content.split(_FILLED_AT_ONCE):
            if _madvise(piece.data_ptr(), len(piece), _MADV_POPULATE_READ):
                # Linux before 5.14. A fault for each page takes twice as long.
                piece[:: mmap.PAGESIZE].max()
        if self._gpu is not None:
            self._pin()

    def _pin(self) -> None:
        for start, end in self.pieces(0, len(self.content)):
            address = self.content.data_ptr() + start
            if error := self._ask_driver("cudaHostRegister", address, end - start, 0):
                print(
                    f"failslow: {(len(self.content) - start) >> 20:,} MiB of {self.path} are not "
                    f"pinned, as CUDA refused with error {error}. Snapshots and moves are slower",
                    file=sys.stderr,
                    flush=True,
                )
                return
            self._pinned.append(address)

    def _unmap(self) -> None:
        while self._pinned:
            self._ask_driver("cudaHostUnregister", self._pinned.pop())
        # The file keeps the pages. Unmapping would let go of them all under one lock.
        for piece in self.content.split(_FILLED_AT_ONCE):
            _madvise(piece.data_ptr(), len(piece), mmap.MADV_DONTNEED)
        self.content = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _ask_driver(self, function: str, *arguments: int) -> int:
        with outside_captures(), torch.cuda.device(self._gpu):
            if error := int(getattr(torch.cuda.cudart(), function)(*arguments)):
                # CUDA keeps it for this thread's next launch. PyTorch has no other way to clear it.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device="cuda")
        return error


def _grow(descriptor: int, size: int) -> None:
    before = os.fstat(descriptor).st_size
    try:
        for start in range(before, size, _FILLED_AT_ONCE):
            # A full tmpfs gives this an error, where it would kill the user of a mapping.
            os.posix_fallocate(descriptor, start, min(_FILLED_AT_ONCE, size - start))
    except OSError:
        _shrink(descriptor, before)
        raise


def _shrink(descriptor: int, size: int) -> None:
    for end in reversed(range(size, os.fstat(descriptor).st_size, _FILLED_AT_ONCE)):
        os.ftruncate(descriptor, end)
