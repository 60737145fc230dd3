"""Every transport passes one test, between real processes."""

import random

import pytest
import torch
import torch.distributed as dist

from failslow.protocol.snapshots import Part
from megatron_patches.state.buffer import Buffer
from megatron_patches.state.routing import route
from megatron_patches.state.shards import Shard, ShardSet
from megatron_patches.state.transports.memory_folder import MemoryFolder
from megatron_patches.state.transports.process_group import ProcessGroup
from tests.state.ranks import RANKS, run_ranks

# It divides no element, so that chunks end in the middle of them.
CHUNK_BYTES = 101
TRANSPORTS = {
    "memory folder": lambda folder, rank: MemoryFolder(
        Part(snapshot=(1, 1), rank=rank, world_size=RANKS),
        Buffer(folder / f"{rank}.bin"),
        chunk_bytes=CHUNK_BYTES,
    ),
    "process group": lambda folder, rank: ProcessGroup(CHUNK_BYTES),
}
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.uint8)


def divided(tensors, rng):
    """Each rank's shards: every tensor is cut at random, and the parts are dealt out."""
    shards = {rank: [] for rank in range(RANKS)}
    for name, tensor in tensors.items():
        cuts = [0, *sorted(rng.choices(range(len(tensor)), k=RANKS - 1)), len(tensor)]
        for rank, start, end in zip(rng.sample(range(RANKS), RANKS), cuts, cuts[1:], strict=False):
            shards[rank].append(Shard(name, start, tensor[start:end]))
    return shards


def offer(transport, shards):
    if isinstance(transport, ProcessGroup):
        return transport.offer(shards)
    laid_out = transport.lay_out(shards)
    laid_out.copy()
    laid_out.publish()


def exchange(rank, make, folder):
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

        transport = make(folder / str(seed), rank)
        offer(transport, Watched(old[rank]))
        dist.barrier()
        transport.fetch(own if seed else transfers, ShardSet(blank))
        for filled, expected in zip(blank, new[rank], strict=True):
            assert torch.equal(filled.tensor, expected.tensor), filled.name


@pytest.mark.parametrize("name", TRANSPORTS)
def test_shards_arrive_whole_however_they_were_divided(name, tmp_path):
    run_ranks(exchange, TRANSPORTS[name], tmp_path)
