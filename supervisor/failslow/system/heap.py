"""Have glibc hold a CPU job's tensors as CUDA's allocator would."""

import ctypes
import mmap

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None)
_libc.sbrk.restype = ctypes.c_size_t
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
_start: int | None = None


def keep_freed_memory() -> None:
    """Or each step would get its gradients and activations from the kernel again."""
    global _start
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _start = _libc.sbrk(0) // mmap.PAGESIZE * mmap.PAGESIZE


def release_freed_memory() -> None:
    """A new model does not fill every gap that the old one left, and the gaps would add up.

    Huge pages take fewer faults. On a GPU this does nothing.
    """
    if _start:
        _libc.malloc_trim(0)
        _libc.madvise(_start, _libc.sbrk(0) - _start, mmap.MADV_HUGEPAGE)
