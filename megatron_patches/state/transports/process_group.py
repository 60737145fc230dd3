"""Between any two running ranks, over the job's own process group."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from megatron_patches.distributed.collectives import exchange_device, transfer, unrecorded
from megatron_patches.state.routing import CHUNK_BYTES, Transfer
from megatron_patches.state.shards import ShardSet


class ProcessGroup:
    def __init__(self, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._offered, self._chunk_bytes = ShardSet(), chunk_bytes

    def offer(self, shards: ShardSet) -> None:
        self._offered = shards

    @unrecorded()
    def fetch(self, transfers: Sequence[Transfer], into: ShardSet) -> None:
        rank, device = dist.get_rank(), exchange_device()
        # All ranks go through the transfers in one order, so no two can wait for each other.
        for sender, receiver, span in sorted(transfers):
            for chunk in span.in_chunks(self._chunk_bytes):
                if rank == sender == receiver:
                    into.write(chunk, self._offered.read(chunk))
                elif rank == sender:
                    transfer(dist.isend, self._offered.read(chunk).to(device), receiver)
                elif rank == receiver:
                    data = torch.empty(chunk.end - chunk.start, dtype=torch.uint8, device=device)
                    transfer(dist.irecv, data, sender)
                    into.write(chunk, data)
