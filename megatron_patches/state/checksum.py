"""A checksum of shards whose sum over all ranks does not depend on how they are divided.

Each tensor is cut into blocks at fixed global offsets. A block's elements are added up as integers,
and weighted by the tensor's name and the block's number. So it sees a changed bit, and a piece that
has landed in another tensor or another block. It runs where the tensors are, in under 40 MiB.
"""

import zlib
from collections.abc import Iterable, Iterator

import torch

from megatron_patches.state.shards import Shard

MODULUS = 1 << 32
_BLOCK = 1024
# Narrow types are widened in a copy, which this bounds.
_BLOCKS_AT_ONCE = 1 << 12
_WEIGHTED_AT_ONCE = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16}
_FACTORS = (0x9E3779B97F4A7C15 - (1 << 64), 0xBF58476D1CE4E5B9 - (1 << 64))


def checksum(shards: Iterable[Shard]) -> int:
    totals: dict[torch.device, _Total] = {}
    for shard in shards:
        seed, device = zlib.crc32(shard.name.encode()), shard.tensor.device
        for first, rows in _blocks(shard):
            if device not in totals:
                totals[device] = _Total()
            totals[device].add(seed + first, rows)
    return sum(total.read() for total in totals.values()) % MODULUS


class _Total:
    """Of the blocks on one device. Only `read` waits for that."""

    def __init__(self) -> None:
        self._sums: list[torch.Tensor] = []
        self._numbers: list[torch.Tensor] = []
        self._blocks = 0
        self._total: torch.Tensor | int = 0

    def add(self, first: int, rows: torch.Tensor) -> None:
        if self._blocks >= _WEIGHTED_AT_ONCE:
            self._weigh()
        count = rows.shape[0]
        self._sums.append(rows.sum(dim=1, dtype=torch.int32))
        self._numbers.append(torch.arange(first, first + count, device=rows.device))
        self._blocks += count

    def read(self) -> int:
        self._weigh()
        return int(self._total)

    def _weigh(self) -> None:
        """In 64 bits that wrap around."""
        weights = torch.cat(self._numbers)
        for factor in _FACTORS:
            weights *= factor
            weights ^= (weights >> 32).bitwise_and_(MODULUS - 1)
        # Odd, so that no change to one block is multiplied away.
        weights |= 1
        self._total = weights.mul_(torch.cat(self._sums)).sum() + self._total
        self._sums, self._numbers, self._blocks = [], [], 0


def _blocks(shard: Shard) -> Iterator[tuple[int, torch.Tensor]]:
    """Runs of blocks as the rows of a matrix, each with the number of its first."""
    if not shard.tensor.numel():
        return
    kind = _INTEGERS.get(shard.tensor.element_size(), torch.int32)
    flat = shard.tensor.detach().contiguous().view(-1).view(kind)
    start, done = shard.span.start // flat.element_size(), 0
    while left := flat.numel() - done:
        block, into = divmod(start + done, _BLOCK)
        width = min(_BLOCK - into, left)
        count = min(left // _BLOCK, _BLOCKS_AT_ONCE) if width == _BLOCK else 1
        yield block, flat[done : done + count * width].view(count, width)
        done += count * width
