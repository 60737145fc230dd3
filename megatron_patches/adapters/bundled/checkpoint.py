"""The bundled trainer's checkpoints, in Megatron's distributed format."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject

from megatron_patches.state.keeper import Progress
from megatron_patches.state.optimizer_scalars import keeping_schedule
from megatron_patches.state.optimizer_shards import unchained
from megatron_patches.state.rng import capture_rng, restore_rng
from megatron_patches.training.trainer import Built


def load(built: Built, folder: Path, with_rng: bool) -> Progress:
    (model,), optimizer, _ = built
    loaded = dist_checkpointing.load(_sharded_state(built, with_rng, loading=True), str(folder))
    model.module.load_state_dict(loaded["model"])
    adam = loaded["optimizer"].get("optimizer", loaded["optimizer"])
    if type(optimizer.optimizer).__module__.startswith("torch."):
        # Megatron 0.16 leaves the count out while it is 0, and PyTorch's Adam needs it.
        adam["state"].setdefault("common_step", torch.tensor(0.0))
    with keeping_schedule(list(unchained(optimizer))):
        optimizer.load_state_dict(loaded["optimizer"])
    if with_rng:
        restore_rng(loaded["rng"])
    return loaded["progress"]


def write(built: Built, progress: Progress, folder: Path) -> None:
    dist_checkpointing.save(_sharded_state(built, True) | {"progress": progress}, str(folder))


def _sharded_state(built: Built, with_rng: bool, loading: bool = False) -> dict[str, Any]:
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    metadata = {"dp_cp_group": group, "singleton_local_shards": False}
    state = {"model": built.chunks[0].module.sharded_state_dict(metadata=metadata)}
    state["optimizer"] = built.optimizer.sharded_state_dict(
        state, is_loading=loading, metadata=metadata
    )
    if with_rng:
        shape, offset = (dist.get_world_size(),), (dist.get_rank(),)
        state["rng"] = ShardedObject("rng", capture_rng(), shape, offset)
    return state
