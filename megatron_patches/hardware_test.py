"""Time a matrix multiplication and point-to-point transfers while the job is held."""

import functools
import statistics
import time
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from failslow.measure import HardwareTest
from failslow.protocol import Timings
from megatron_patches.agreement import exchange_device, on_any_rank, transfer
from megatron_patches.drill import Drills

_REPEATS = 3
# By device: the side of the matrices, multiplications in one timing, and bytes in one transfer.
_SIZES = {"cuda": (4096, 20, 64 << 20), "cpu": (256, 20, 256 << 10)}
_MATMUL_PACES = 5
_BUFFER_SHARES, _LONG_TRIP_MS = (256, 64, 16, 4, 1), 50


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


def run_test(test_id: int, test: HardwareTest, drills: Drills) -> Timings:
    """Every rank calls this. It draws no random numbers, so training goes on as it would have."""
    rank, device = dist.get_rank(), exchange_device()
    side, products, nbytes = _SIZES[device.type]
    on_any_rank(False)
    matmul_ms = None
    if rank in test.ranks and _has_room(device, 4 * side * side):
        matmul_ms = _time_matmul(device, side, products, drills)
    transfers = []
    # A rank that is short of memory must not be pushed over the edge by a test.
    if not on_any_rank(not _has_room(device, nbytes)):
        for pairs in disjoint_rounds(test.pairs):
            for first, second in pairs:
                if rank in (first, second):
                    buffer = torch.zeros(nbytes, dtype=torch.uint8, device=device)
                    round_trip_ms = _time_round_trip(buffer, first, second)
                    if rank == first:
                        transfers.append((first, second, round_trip_ms / 2))
            on_any_rank(False)
    return Timings(
        test_id=test_id,
        rank=rank,
        matmul_ms=matmul_ms,
        transfers=tuple(transfers),
        transfer_bytes=nbytes,
    )


def _has_room(device: torch.device, nbytes: int) -> bool:
    if device.type == "cpu":
        return True
    cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + cached > 4 * nbytes


def _median_ms(device: torch.device, work: Callable[[], None]) -> float:
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1000)
    # The first run sets up connections and kernels, and waits for the peer.
    return statistics.median(times[1:])


def _time_matmul(device: torch.device, side: int, products: int, drills: Drills) -> float:
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    # A GPU draws little power on constant operands, which would hide a power cap.
    wave = torch.arange(side, device=device, dtype=torch.float32)
    matrix = torch.outer(wave.sin().to(dtype), wave.cos().to(dtype))
    result = torch.empty_like(matrix)

    def multiply() -> None:
        drills.begin_work()
        for _ in range(products):
            torch.mm(matrix, matrix, out=result)
        drills.end_work(_MATMUL_PACES)

    return _median_ms(device, multiply)


def _time_round_trip(buffer: torch.Tensor, first: int, second: int) -> float:
    """A very slow link is timed with part of the buffer, so that the job is not held for long."""
    leads = dist.get_rank() == first
    peer = second if leads else first
    there, back = (dist.isend, dist.irecv) if leads else (dist.irecv, dist.isend)

    def round_trip(part: torch.Tensor) -> None:
        transfer(there, part, peer)
        transfer(back, part, peer)

    for share in _BUFFER_SHARES:
        time_ms = _median_ms(
            buffer.device, functools.partial(round_trip, buffer[: len(buffer) // share])
        )
        enough = torch.tensor([time_ms > _LONG_TRIP_MS], dtype=torch.uint8, device=buffer.device)
        transfer(there, enough, peer)
        if enough.item():
            break
    return time_ms * share
