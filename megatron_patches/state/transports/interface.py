"""What every transport does."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from megatron_patches.state.routing import Span, Transfer
from megatron_patches.state.shards import ShardSet

CHUNK_BYTES = 64 << 20
"""Bounds the memory that a transport needs beside the state itself."""


class Transport(Protocol):
    """One rank's end. All senders have made their offer before any rank fetches."""

    def offer(self, shards: ShardSet) -> None:
        """Let the ranks fetch these from this one. They must not change until all have."""

    def fetch(self, transfers: Sequence[Transfer], into: ShardSet) -> None:
        """Every rank calls it, with at least the transfers that it sends or receives."""


def in_chunks(span: Span, size: int) -> Iterator[Span]:
    for start in range(span.start, span.end, size):
        yield Span(span.name, start, min(span.end, start + size))
