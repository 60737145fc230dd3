"""Durable checkpoints in Megatron's distributed format, with a manifest of checksums."""

import time
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject

from failslow.topology.split import Plan
from megatron_patches.runtime.session import Session
from megatron_patches.state.checkpoints import Publisher, skip_manager_process
from megatron_patches.state.optimizer_scalars import keeping_schedule
from megatron_patches.state.optimizer_shards import unchained
from megatron_patches.state.rng import capture_rng, restore_rng


class Saves:
    """Every rank makes the same calls."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._job, self._launch = session.assignment.job, session.assignment.launch
        assert self._job.trainer
        self._publisher = Publisher(session, self._job.trainer.model_identity())
        self._saved_step: int | None = None
        skip_manager_process()

    def follow(self, model: Any, optimizer: Any, layers: tuple[int, ...], state_bytes: int) -> None:
        self._model, self._optimizer = model, optimizer
        self._layers, self._state_bytes = layers, state_bytes

    def load(self, step: int) -> dict[str, Any]:
        """Fill the model and the optimizer, and return the `progress` that was saved."""
        folder, manifest = self._publisher.store.path(step), self._publisher.verify(step)
        # Random state belongs to a rank, so another layout starts from the seed, as in Megatron.
        with_rng = manifest.layout == self._launch.topology
        loaded = dist_checkpointing.load(self._sharded_state(with_rng, loading=True), str(folder))
        self._model.module.load_state_dict(loaded["model"])
        adam = loaded["optimizer"].get("optimizer", loaded["optimizer"])
        if type(self._optimizer.optimizer).__module__.startswith("torch."):
            # Megatron 0.16 leaves the count out while it is 0, and PyTorch's Adam needs it.
            adam["state"].setdefault("common_step", torch.tensor(0.0))
        with keeping_schedule(list(unchained(self._optimizer))):
            self._optimizer.load_state_dict(loaded["optimizer"])
        if with_rng:
            restore_rng(loaded["rng"])
        self._saved_step = step
        return loaded["progress"]

    def save(self, step: int, progress: dict[str, Any]) -> str | None:
        """Returns why it failed. Earlier checkpoints are untouched then, and training can go on."""
        if step == self._saved_step and self._publisher.still_there(step):
            return None
        began, publisher = time.monotonic(), self._publisher
        plan = Plan(self._layers, self._session.micro_batches)

        def write() -> None:
            state = self._sharded_state(True) | {"progress": progress}
            dist_checkpointing.save(state, str(publisher.staged(step)))

        with self._session.phase("save"):
            problem = publisher.write(step, self._state_bytes, write)
            problem = problem or publisher.publish(step, plan)
            publisher.conclude(step, problem, began)
        if problem is None:
            self._saved_step = step
        return problem

    def _sharded_state(self, with_rng: bool, loading: bool = False) -> dict[str, Any]:
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"dp_cp_group": group, "singleton_local_shards": False}
        state = {"model": self._model.module.sharded_state_dict(metadata=metadata)}
        state["optimizer"] = self._optimizer.sharded_state_dict(
            state, is_loading=loading, metadata=metadata
        )
        if with_rng:
            shape, offset = (dist.get_world_size(),), (dist.get_rank(),)
            state["rng"] = ShardedObject("rng", capture_rng(), shape, offset)
        return state
