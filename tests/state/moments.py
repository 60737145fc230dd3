"""What snapshots do with the FP16 and FP8 moments of Transformer Engine's Adam. For each rank."""

import gc
import io
import threading

import torch
import torch.distributed as dist

from failslow.protocol.snapshots import Part, SnapshotId
from failslow.storage import snapshots as files
from failslow.system.background import Background
from megatron_patches.distributed.collectives import gather
from megatron_patches.state.buffer import Buffer
from megatron_patches.state.checksum import checksum
from megatron_patches.state.inventory import is_wrapper
from megatron_patches.state.memory_folder import MemoryFolder
from megatron_patches.state.optimizer_shards import stepped, unchained
from megatron_patches.state.shards import FACTOR, Shard, ShardSet
from megatron_patches.state.snapshot_writer import SnapshotWriter
from megatron_patches.state.training_state import TrainingState
from tests.state.models import build, initialize, train


def widened(state):
    """Its shards as format 1 has them: moments as the optimizer itself reads them."""

    def wide(shard):
        adam, master, key = shard.scaled
        return shard._replace(tensor=adam.get_unscaled_state(master, key), scaled=None)

    return [wide(s) if s.scaled else s for s in state.shards() if not s.name.endswith(FACTOR)]


def whole_moments(state):
    """By name, from the slices of all ranks."""
    names = {shard.name for shard in state.shards() if shard.scaled}
    own = [(s.name, s.start, s.tensor.numpy()) for s in widened(state) if s.name in names]
    slices = {}
    for name, _, values in sorted((s for each in gather(own) for s in each), key=lambda s: s[:2]):
        slices.setdefault(name, []).append(torch.from_numpy(values))
    return {name: torch.cat(parts) for name, parts in slices.items()}


def worst_error(before, after):
    """As a share of each tensor's largest value."""
    assert before.keys() == after.keys()
    errors = [(after[n] - before[n]).abs().max() / before[n].abs().max() for n in before]
    return float(torch.tensor([0, *errors]).max())


def live_bytes(buffer):
    gc.collect()
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = [each.untyped_storage() for each in tensors if not is_wrapper(each)]
    sizes = {each.data_ptr(): each.nbytes() for each in storages}
    return sum(size for start, size in sizes.items() if start != buffer.content.data_ptr())


def extra_bytes(state, steps, folder):
    """The most that is alive beyond a step's own, before and after each of two copies."""
    buffer, writer = Buffer(folder / f"counted-{dist.get_rank()}.bin"), SnapshotWriter(None)
    memory = MemoryFolder(Part(snapshot=(1, 1), rank=0, world_size=1), buffer)
    thread, usual, counts = Background("snapshots"), live_bytes(buffer), []
    for _ in range(2):
        header, counted = Shard("header", 0, torch.zeros(2, dtype=torch.int64)), threading.Event()
        write = writer.prepare(state.shards(), header, lambda _: False, False)
        thread.submit(counted.wait)
        copying = thread.submit(lambda write=write: write(memory))
        del write
        counts.append(live_bytes(buffer))
        counted.set()
        copying.result()
        next(steps)
        counts.append(live_bytes(buffer))
    return max(counts) - usual


def write_format_1(state, snapshot, memory_folder):
    rank, packed = dist.get_rank(), io.BytesIO()
    torch.save(({}, {}, state.scalars()), packed)
    record = torch.frombuffer(bytearray(packed.getvalue()), dtype=torch.uint8)
    shards = [Shard(f"rank{rank}/record", 0, record), *widened(state)]
    header = Shard(f"rank{rank}/header", 0, torch.tensor([checksum(shards), len(record), 1]))
    part = Part(format=1, snapshot=snapshot, rank=rank, world_size=dist.get_world_size())
    buffer = Buffer(files.in_memory(memory_folder) / f"own-{rank}-old.bin")
    offer = MemoryFolder(part, buffer).lay_out(ShardSet([header, *shards]))
    offer.copy()
    offer.publish()
    dist.barrier()


def findings(case, snapshots, memory_folder, step):
    initialize(case)
    chunks, optimizer = build(case, case.before, seed=100)
    state, steps = TrainingState(chunks, optimizer), train(case, chunks, optimizer, range(6))
    next(steps), next(steps)
    count = sum(each.master.numel() for part in unchained(optimizer) for each in stepped(part))
    found = {"extra": extra_bytes(state, steps, memory_folder) / count}
    found["stored"] = sum(s.tensor.nbytes for s in state.shards() if "exp_avg" in s.name) / count
    before, new, old = whole_moments(state), SnapshotId(1, step), SnapshotId(0, step)
    snapshots.take(state, {}, step, ()).result()
    write_format_1(state, old, memory_folder)
    for name, snapshot, split in (("same split", new, case.before), ("format 1", old, case.after)):
        state.free()
        state = TrainingState(*build(case, split, seed=200))
        snapshots.load(state, snapshot)
        found[name] = worst_error(before, whole_moments(state))
    state.free()
    return gather(found)
