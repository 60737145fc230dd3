"""Durable checkpoints in Megatron's distributed format, with a manifest of checksums."""

import os
import queue
import shutil
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import filesystem_async
from torch.distributed.checkpoint import CheckpointException

from failslow.layout import Plan
from failslow.storage.checkpoints import MANIFEST, CheckpointStore, FileSum, Manifest, checksum
from failslow.storage.files import sync, write_atomically
from megatron_patches.agreement import on_any_rank
from megatron_patches.channel import StateError
from megatron_patches.session import Session
from megatron_patches.training_state import capture_rng, restore_rng

# Megatron 0.16 spawns a manager process for this queue, which takes seconds. Saves here are
# synchronous, so its writer and reader are one process.
if hasattr(filesystem_async, "_get_write_results_queue"):
    filesystem_async._get_write_results_queue = queue.Queue

_SPARE_BYTES = 1 << 20


def _gather(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Checkpoints:
    """Every rank makes the same calls."""

    def __init__(self, session: Session, model: Any, optimizer: Any, state_bytes: int) -> None:
        self._session, self._model, self._optimizer = session, model, optimizer
        self._state_bytes = state_bytes
        self._job, self._launch = session.assignment.job, session.assignment.launch
        self._store = CheckpointStore(self._job.ckpt_dir)
        self._saved_step: int | None = None
        # The ranks that see this rank's checkpoint folder share out the work on it.
        self._index, self._count = dist.get_rank(), dist.get_world_size()
        if not self._launch.shared_checkpoints:
            self._index, self._count = int(os.environ["LOCAL_RANK"]), self._job.nproc_per_node

    def load(self, step: int) -> dict[str, Any]:
        """Fill the model and the optimizer, and return the `progress` that was saved."""
        folder, manifest = self._store.path(step), self._store.manifest(step)
        if manifest is None:
            raise StateError(f"{folder} has no readable {MANIFEST}")
        for name in sorted(manifest.files)[self._index :: self._count]:
            if not (folder / name).is_file() or checksum(folder / name) != manifest.files[name]:
                raise StateError(f"{folder / name} is not as it was saved")
        on_any_rank(False)
        # Random state belongs to a rank, so another layout starts from the seed, as in Megatron.
        with_rng = manifest.layout == self._job.layout
        loaded = dist_checkpointing.load(self._sharded_state(with_rng, loading=True), str(folder))
        self._model.module.load_state_dict(loaded["model"])
        self._optimizer.load_state_dict(loaded["optimizer"])
        if with_rng:
            restore_rng(loaded["rng"])
        self._saved_step = step
        return loaded["progress"]

    def save(self, step: int, progress: dict[str, Any]) -> str | None:
        """Returns why it failed. Earlier checkpoints are untouched then, and training can go on."""
        if step == self._saved_step:
            return None
        began = time.monotonic()
        staged = self._store.staging(self._launch.generation) / self._store.path(step).name
        with self._session.phase("save"):
            problem = self._prepare(staged) or self._write(staged, progress)
            problem = problem or self._publish(staged, step)
            if problem and self._index == 0:
                shutil.rmtree(staged, ignore_errors=True)
        if problem is None:
            self._saved_step = step
        if dist.get_rank() == 0 and problem:
            message = f"The checkpoint of step {step} could not be saved: {problem}"
            self._session.notice("checkpoint_failed", message, warning=True, step=step)
        elif dist.get_rank() == 0:
            seconds = round(time.monotonic() - began, 3)
            self._session.notice(
                "checkpoint_saved", f"Saved step {step}", step=step, seconds=seconds
            )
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

    def _prepare(self, staged: Path) -> str | None:
        """Look for room first: when the disk fills, not every rank hears of it from Megatron."""
        needed = sum(_gather(self._state_bytes)) // self._job.layout.dp + _SPARE_BYTES
        problem = None
        if self._index == 0:
            try:
                shutil.rmtree(staged, ignore_errors=True)
                staged.mkdir(parents=True)
                if (free := shutil.disk_usage(staged).free) < needed:
                    problem = f"it needs {needed:,} bytes, and {self._store.folder} has {free:,}"
            except OSError as error:
                problem = str(error)
        return _first(problem)

    def _write(self, staged: Path, progress: dict[str, Any]) -> str | None:
        try:
            dist_checkpointing.save(self._sharded_state(True) | {"progress": progress}, str(staged))
        except CheckpointException as error:
            return _first(str(error).strip().splitlines()[-1])
        return _first(None)

    def _publish(self, staged: Path, step: int) -> str | None:
        sums: dict[str, FileSum] = {}
        for file in sorted(staged.iterdir())[self._index :: self._count]:
            sync(file)
            sums[file.name] = checksum(file)
        files = {name: value for part in _gather(sums) for name, value in part.items()}
        problem = None
        if self._index == 0:
            try:
                self._finish(staged, step, files)
            except OSError as error:
                problem = str(error)
        return _first(problem)

    def _finish(self, staged: Path, step: int, files: dict[str, FileSum]) -> None:
        assert self._job.trainer
        manifest = Manifest(
            step=step,
            model=self._job.trainer.model_identity(),
            layout=self._job.layout,
            plan=Plan(self._launch.plan.layers, self._session.micro_batches),
            files=files,
        )
        write_atomically(staged / MANIFEST, manifest.model_dump_json(indent=1))
        if self._launch.shared_checkpoints:
            self._store.publish(self._launch.generation, step)
            self._store.prune(self._launch.generation, self._job.settings.keep_checkpoints)
        else:
            # Copied together, the nodes' parts make a whole checkpoint.
            parts = self._store.folder / "parts"
            parts.mkdir(exist_ok=True)
            shutil.rmtree(parts / staged.name, ignore_errors=True)
            staged.rename(parts / staged.name)


def _first(problem: str | None) -> str | None:
    return next(filter(None, _gather(problem)), None)
