"""Route between running ranks, none of which learns all that the others have.

Each name has a directory rank, chosen by its hash. That rank hears who has it and who wants it,
routes it, and tells the two ends of each transfer.
"""

import zlib
from collections.abc import Sequence

import torch.distributed as dist

from megatron_patches.distributed.collectives import all_to_all
from megatron_patches.state.routing import GapError, NodeOf, Span, Transfer, route


def route_together(have: Sequence[Span], want: Sequence[Span], node_of: NodeOf) -> list[Transfer]:
    """Every rank calls it, and gets its own transfers. A gap raises GapError on all of them."""
    size = dist.get_world_size()
    heard = all_to_all(list(zip(_by_directory(have, size), _by_directory(want, size), strict=True)))
    all_have, all_want = (
        {rank: [Span(*span) for span in spans] for rank, spans in enumerate(side)}
        for side in zip(*heard, strict=True)
    )
    by_end: list[list[Transfer]] = [[] for _ in range(size)]
    gap = None
    try:
        for transfer in route(all_have, all_want, node_of):
            for end in {transfer.sender, transfer.receiver}:
                by_end[end].append(transfer)
    except GapError as error:
        gap = (error.rank, error.span)

    own: list[Transfer] = []
    for found, transfers in all_to_all([(gap, transfers) for transfers in by_end]):
        if found:
            raise GapError(found[0], Span(*found[1]))
        own += [Transfer(sender, receiver, Span(*span)) for sender, receiver, span in transfers]
    return own


def _by_directory(spans: Sequence[Span], size: int) -> list[list[Span]]:
    shares: list[list[Span]] = [[] for _ in range(size)]
    for span in spans:
        shares[zlib.crc32(span.name.encode()) % size].append(span)
    return shares
