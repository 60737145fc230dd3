"""Tensors that know their global name and offset, whichever rank holds them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from megatron_patches.state.routing import Span

FACTOR = "/factor"
"""Ends the name of a scaled shard's factor."""


class Scaled(Protocol):
    """A tensor whose values are its narrow elements times one factor."""

    def assign(self, values: torch.Tensor) -> None:
        """They are in 32 bits, and may be spoilt."""

    def apply_factors(self, starts: Sequence[int], factors: Sequence[torch.Tensor]) -> None:
        """Its elements have been written, and those from each start on had that factor."""


class Shard(NamedTuple):
    """Elements `start` onwards of a flattened tensor. The distributed optimizer holds parts."""

    name: str
    start: int
    tensor: torch.Tensor
    copies: int = 1
    """How many replicas hold it."""
    early: bool = False
    """A forward or backward pass may change it, so a snapshot cannot copy it while they run."""
    replica: int = 0
    """Which of its holders this rank is, counted from 0."""
    scaled: Scaled | None = None
    """That of which `tensor` has the narrow elements."""

    @property
    def span(self) -> Span:
        start = self.start * self.tensor.element_size()
        return Span(self.name, start, start + self.tensor.nbytes)

    def factor(self, start: int, tensor: torch.Tensor) -> "Shard":
        """That of the slice which begins at `start`. Its offset says so, whoever holds it."""
        return self._replace(name=self.name + FACTOR, start=start, tensor=tensor, scaled=None)


class ShardSet:
    """Shards, read and written as bytes. A name may occur more than once."""

    def __init__(self, shards: Iterable[Shard] = ()) -> None:
        self._by_name: dict[str, list[Shard]] = defaultdict(list)
        for shard in shards:
            self._by_name[shard.name].append(shard)

    def __iter__(self) -> Iterator[Shard]:
        return (shard for shards in self._by_name.values() for shard in shards)

    def spans(self) -> list[Span]:
        return [shard.span for shard in self]

    def read(self, span: Span) -> torch.Tensor:
        """`span` lies within one shard. Nothing is copied, if that is contiguous."""
        shard = next(s for s in self._by_name[span.name] if s.span.overlap(span) == span)
        return _bytes_of(shard.tensor.contiguous(), shard.span, span)

    def write(self, span: Span, data: torch.Tensor) -> None:
        for shard in self._by_name[span.name]:
            if part := shard.span.overlap(span):
                dense = shard.tensor.contiguous()
                _bytes_of(dense, shard.span, part).copy_(_bytes_of(data, span, part))
                if dense is not shard.tensor:
                    shard.tensor.detach().copy_(dense)


def _bytes_of(tensor: torch.Tensor, whole: Span, part: Span) -> torch.Tensor:
    content = tensor.detach().view(-1).view(torch.uint8)
    return content[part.start - whole.start : part.end - whole.start]
