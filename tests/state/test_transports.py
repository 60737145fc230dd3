"""Every transport passes one test, between real processes."""

import random

import pytest
import torch
import torch.distributed as dist

from failslow.protocol.snapshots import Part
from megatron_patches.state import gathering
from megatron_patches.state.buffer import Buffer
from megatron_patches.state.memory_folder import MemoryFolder
from megatron_patches.state.routing import route
from megatron_patches.state.shards import Shard, ShardSet
from tests.state.ranks import RANKS, run_ranks

# It divides no element, so that chunks end in the middle of them.
CHUNK_BYTES = 101
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.uint8)


def divided(tensors, rng):
    """Each rank's shards: every tensor is cut at random, and the parts are dealt out."""
    shards = {rank: [] for rank in range(RANKS)}
    for name, tensor in tensors.items():
        cuts = [0, *sorted(rng.choices(range(len(tensor)), k=RANKS - 1)), len(tensor)]
        for rank, start, end in zip(rng.sample(range(RANKS), RANKS), cuts, cuts[1:], strict=False):
            shards[rank].append(Shard(name, start, tensor[start:end]))
    return shards


def through_memory(folder, rank, transfers, offered, into):
    part = Part(snapshot=(1, 1), rank=rank, world_size=RANKS)
    memory = MemoryFolder(part, Buffer(folder / f"{rank}.bin"), chunk_bytes=CHUNK_BYTES)
    offer = memory.lay_out(offered)
    offer.copy()
    offer.publish()
    dist.barrier()
    memory.fetch(transfers, into)


def through_the_group(folder, rank, transfers, offered, into):
    gathering.exchange(transfers, offered, into, CHUNK_BYTES)


def exchange(rank, transport, folder):
    class Watched(ShardSet):
        def read(self, span):
            assert span.end - span.start <= CHUNK_BYTES
            return super().read(span)

    for seed in range(3):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        tensors = {str(dtype): (torch.rand(200) * 99 + 1).to(dtype) for dtype in DTYPES}
        old, new = divided(tensors, rng), divided(tensors, rng)
        # Every rank wants these, and each is awkward in its own way.
        odd = [Shard("scalar", 0, torch.tensor(3.5)), Shard("turned", 0, torch.rand(9, 7).t())]
        old[seed] += odd
        for shards in new.values():
            shards += odd
        have, want = ({r: ShardSet(s).spans() for r, s in side.items()} for side in (old, new))
        transfers, gaps = route(have, want, lambda each: each // 2)
        assert not gaps
        own = [transfer for transfer in transfers if rank in transfer[:2]]
        rng.seed(rank)
        rng.shuffle(own)
        blank = [shard._replace(tensor=torch.zeros_like(shard.tensor)) for shard in new[rank]]

        routes = own if seed else transfers
        transport(folder / str(seed), rank, routes, Watched(old[rank]), ShardSet(blank))
        for filled, expected in zip(blank, new[rank], strict=True):
            assert torch.equal(filled.tensor, expected.tensor), filled.name


@pytest.mark.parametrize("transport", [through_memory, through_the_group])
def test_shards_arrive_whole_however_they_were_divided(transport, tmp_path):
    run_ranks(exchange, transport, tmp_path)
