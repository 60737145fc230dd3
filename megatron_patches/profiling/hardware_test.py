"""Time a matrix multiplication, a copy and point-to-point transfers while the job is held."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from failslow.detect.hardware import GPU_TRANSFER_BYTES
from failslow.measure.step import HardwareTest
from failslow.protocol.reports import Timings
from megatron_patches.distributed.collectives import (
    StepVote,
    exchange_device,
    on_any_rank,
    transfer,
)
from megatron_patches.profiling.drills import DrillPacer

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Sizes:
    side: int
    products: int
    """Multiplications in one timing."""
    load_seconds: float
    """How long they go on: a GPU lowers its clocks only under a lasting load."""
    copy_bytes: int
    """More than a GPU's cache holds. Ranks on a CPU have no memory of their own to test."""
    transfer_bytes: int
    trips: tuple[int, ...]
    """Round trips in one timing. One alone over NVLink is mostly the time to launch it."""
    long_timing_ms: float


_SIZES = {
    "cuda": _Sizes(4096, 100, 1.0, 256 << 20, GPU_TRANSFER_BYTES, (4, 16, 64), 10),
    "cpu": _Sizes(256, 20, 0.0, 0, 256 << 10, (), 50),
}
_REPEATS, _COPIES, _MATMUL_PACES = 3, 100, 5
_BUFFER_SHARES = (256, 64, 16, 4, 1)
# Kernels and cuBLAS take memory outside PyTorch's cache when they are first used.
_MIN_SPARE_BYTES = 256 << 20
# So does NCCL, for good, with each new peer. It cannot go on after failing to, so this is ample.
_MIN_SPARE_BYTES_TO_CONNECT = 2 << 30

_connected: set[int] = set()


def disjoint_rounds(pairs: Iterable[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Group pairs so that no rank is in two of one round."""
    rounds: list[tuple[set[int], list[tuple[int, int]]]] = []
    for pair in pairs:
        free = next((entry for entry in rounds if entry[0].isdisjoint(pair)), None)
        if free is None:
            rounds.append(free := (set(), []))
        free[0].update(pair)
        free[1].append(pair)
    return [members for _, members in rounds]


def run_test(test_id: int, test: HardwareTest, pacer: DrillPacer) -> Timings:
    """Every rank calls this. It draws no random numbers, so training goes on as it would have."""
    rank, device = dist.get_rank(), exchange_device()
    sizes, memory = _SIZES[device.type], _Memory(device)
    on_any_rank(False)
    matmul_ms = copy_ms = None
    if rank in test.ranks:
        matmul_ms = memory.attempt("multiplication", lambda: _time_matmul(device, sizes, pacer))
        if sizes.copy_bytes:
            copy_ms = memory.attempt("copy", lambda: _time_copy(device, sizes.copy_bytes))
    transfers = []
    for pairs in disjoint_rounds(test.pairs):
        transfers += _run_round(pairs, device, sizes, memory)
    memory.give_back()
    on_any_rank(False)
    return Timings(
        test_id=test_id,
        rank=rank,
        matmul_ms=matmul_ms,
        copy_ms=copy_ms,
        transfers=tuple(transfers),
        transfer_bytes=sizes.transfer_bytes,
        skipped=memory.skipped(),
    )


class _Memory:
    """Runs only the parts that the device has room for."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._reserved = torch.cuda.memory_reserved() if self._on_gpu else 0
        self._skipped: list[str] = []

    def attempt(
        self, part: str, work: Callable[[], Result], spare_bytes: int = _MIN_SPARE_BYTES
    ) -> Result | None:
        try:
            if not self._on_gpu or _spare_gpu_bytes() >= spare_bytes:
                return work()
        except (RuntimeError, MemoryError) as error:
            # cuBLAS, the driver and the CPU's allocator have no exception class for it.
            if isinstance(error, RuntimeError) and not any(
                words in str(error).lower() for words in ("out of memory", "alloc")
            ):
                raise
        if part not in self._skipped:
            self._skipped.append(part)
        return None

    def skipped(self) -> str:
        parts = " and the ".join(self._skipped)
        return f"too little memory was free for the {parts}" if parts else ""

    def give_back(self) -> None:
        """What the test has added to PyTorch's cache may be needed outside it."""
        if self._on_gpu and torch.cuda.memory_reserved() > self._reserved:
            torch.cuda.empty_cache()


def _spare_gpu_bytes() -> int:
    """What stays free outside PyTorch's cache while the job is at its peak."""
    released = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return torch.cuda.mem_get_info()[0] - released


def _run_round(
    pairs: list[tuple[int, int]], device: torch.device, sizes: _Sizes, memory: _Memory
) -> list[tuple[int, int, float]]:
    rank, buffer = dist.get_rank(), None
    first, second = next((pair for pair in pairs if rank in pair), (rank, rank))
    peer = first + second - rank
    if peer != rank:
        buffer = memory.attempt(
            "transfers",
            lambda: torch.zeros(sizes.transfer_bytes, dtype=torch.uint8, device=device),
            _MIN_SPARE_BYTES if peer in _connected else _MIN_SPARE_BYTES_TO_CONNECT,
        )
    # All hear who is ready, so that no rank waits for a peer that has had to skip the round.
    ready = [False] * dist.get_world_size()
    ready[rank] = buffer is not None
    if not StepVote(ready).read()[peer] or buffer is None:
        return []
    _connected.add(peer)
    transfer_ms = _time_round_trip(buffer, sizes, peer, leads=rank == first) / 2
    return [(first, second, transfer_ms)] if rank == first else []


def _median_ms(device: torch.device, work: Callable[[], None], seconds: float = 0.0) -> float:
    times: list[float] = []
    while len(times) <= _REPEATS or sum(times[1:]) < seconds * 1000:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000)
    # The first run sets up connections and kernels, and the next ones may precede throttling.
    return statistics.median(times[-max(_REPEATS, len(times) // 3) :])


def _time_matmul(device: torch.device, sizes: _Sizes, pacer: DrillPacer) -> float:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    # A GPU draws little power on constant operands, which would hide a power cap.
    wave = torch.arange(sizes.side, device=device, dtype=torch.float32)
    matrix = torch.outer(wave.sin().to(dtype), wave.cos().to(dtype))
    result = torch.empty_like(matrix)

    def multiply() -> None:
        pacer.begin_work()
        for _ in range(sizes.products):
            torch.mm(matrix, matrix, out=result)
        pacer.end_work(_MATMUL_PACES)

    return _median_ms(device, multiply, sizes.load_seconds)


def _time_copy(device: torch.device, nbytes: int) -> float:
    source = torch.zeros(nbytes, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)

    def copy() -> None:
        for _ in range(_COPIES):
            target.copy_(source)

    return _median_ms(device, copy)


def _time_round_trip(buffer: torch.Tensor, sizes: _Sizes, peer: int, leads: bool) -> float:
    """Send ever more until a timing is long enough, so that a slow link holds the job no longer."""
    there, back = (dist.isend, dist.irecv) if leads else (dist.irecv, dist.isend)

    def round_trips(part: torch.Tensor, count: int) -> None:
        for _ in range(count):
            transfer(there, part, peer)
            transfer(back, part, peer)

    amounts = [(share, 1) for share in _BUFFER_SHARES] + [(1, trips) for trips in sizes.trips]
    for share, trips in amounts:
        part = buffer[: len(buffer) // share]
        time_ms = _median_ms(buffer.device, functools.partial(round_trips, part, trips))
        enough = buffer[:1].fill_(time_ms > sizes.long_timing_ms)
        transfer(there, enough, peer)
        if enough.item():
            break
    return time_ms * share / trips
