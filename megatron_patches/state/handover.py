"""Pass training state from one generation to the next through memory.

Each old rank leaves its shards in its node's memory folder. A new rank takes what it can from
there, and gets the rest from a rank on the node that has it, over the job's own process group.
"""

import io
from typing import Any, Protocol

import torch
import torch.distributed as dist

from failslow.protocol.worker_messages import Assignment, handover_mark
from failslow.storage.files import write_atomically
from megatron_patches.distributed.collectives import on_any_rank
from megatron_patches.runtime.channel import StateError
from megatron_patches.state.directory import route_together
from megatron_patches.state.routing import GapError, route_available
from megatron_patches.state.shards import Shard, ShardSet
from megatron_patches.state.transports.memory_folder import MemoryFolder
from megatron_patches.state.transports.process_group import ProcessGroup


class State(Protocol):
    """What a hand-over needs of `TrainingState`."""

    def shards(self) -> list[Shard]: ...

    def scalars(self) -> dict[str, Any]: ...

    def restore_scalars(self, scalars: dict[str, Any]) -> None: ...

    def has_optimizer_state(self) -> bool: ...

    def make_optimizer_state(self) -> None: ...


def hand_over(assignment: Assignment, state: State, progress: dict[str, Any], step: int) -> bool:
    """Leave this rank's state in memory. False on all ranks if any had no room.

    `progress` is the trainer's own small state: tensors and plain values.
    """
    rank, folder = dist.get_rank(), assignment.handover_folder(assignment.launch.generation)
    shards, packed = state.shards(), io.BytesIO()
    torch.save({"progress": progress, "scalars": state.scalars()}, packed)
    record = torch.frombuffer(packed.getbuffer(), dtype=torch.uint8)
    header = torch.tensor([len(record), state.has_optimizer_state()], device="cpu")
    memory = MemoryFolder(folder, rank)
    try:
        memory.offer(ShardSet([_own("header", header), _own("record", record), *shards]))
        write_atomically(handover_mark(folder, rank), str(step), durable=False)
        failed = False
    except OSError:
        failed = True
    if not on_any_rank(failed):
        return True
    handover_mark(folder, rank).unlink(missing_ok=True)
    memory.withdraw()
    return False


def take_over(assignment: Assignment, state: State) -> dict[str, Any]:
    """Fill `state` from what the launch resumes from, and return its `progress`."""
    folder = assignment.handover_folder(assignment.launch.resume.generation)
    memory = MemoryFolder(folder, dist.get_rank())
    # The header tells what room to make for the rest.
    header = torch.zeros(2, dtype=torch.int64, device="cpu")
    _fill(ShardSet([_own("header", header)]), memory, assignment)
    record_bytes, has_optimizer_state = header.tolist()
    if has_optimizer_state:
        state.make_optimizer_state()
    record = torch.empty(record_bytes, dtype=torch.uint8, device="cpu")
    _fill(ShardSet([_own("record", record), *state.shards()]), memory, assignment)
    own = torch.load(io.BytesIO(record.numpy().data), weights_only=True, map_location="cpu")
    state.restore_scalars(own["scalars"])
    return own["progress"]


def _own(what: str, tensor: torch.Tensor) -> Shard:
    """It stays with the rank, whichever layers that gets."""
    return Shard(f"rank{dist.get_rank()}/{what}", 0, tensor)


def _fill(wanted: ShardSet, memory: MemoryFolder, assignment: Assignment) -> None:
    rank, per_node = dist.get_rank(), assignment.job.nproc_per_node
    here = {old_rank: shards.spans() for old_rank, shards in memory.offers.items()}
    transfers, gaps = route_available(here, {rank: wanted.spans()}, lambda _: 0)
    memory.fetch(transfers, wanted)
    if not on_any_rank(bool(gaps)):
        return

    # A node's ranks see the same folder, so they share out its offers.
    share = list(memory.offers.values())[assignment.place_on_node(rank) :: per_node]
    served, group = ShardSet(shard for offer in share for shard in offer), ProcessGroup()
    group.offer(served)
    slot_of = assignment.launch.plan.slot_of
    try:
        transfers = route_together(
            served.spans(), gaps.get(rank, ()), lambda each: slot_of(each) // per_node
        )
    except GapError as gap:
        raise StateError(f"The state in memory lacks {gap.span.name}") from gap
    group.fetch(transfers, wanted)
