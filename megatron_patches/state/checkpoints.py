"""Turn what the ranks write into a published checkpoint, and check one before it is loaded."""

import contextlib
import queue
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from failslow.protocol import events
from failslow.storage.checkpoints import MANIFEST, CheckpointStore, FileSum, Manifest, checksum
from failslow.storage.files import patiently, sync, write_atomically
from failslow.topology.split import Plan
from megatron_patches.distributed.collectives import gather, on_any_rank
from megatron_patches.distributed.topology import megatron_topology
from megatron_patches.runtime.channel import StateError, StorageError
from megatron_patches.runtime.session import Session
from megatron_patches.state import write_errors

_SPARE_BYTES = 1 << 20
# The controller makes a fence again within seconds of its deletion.
_FENCE_SECONDS = 10


def skip_manager_process() -> None:
    """Megatron 0.16 spawns one for its queue of results, which takes seconds.

    Only for synchronous saves, where the queue's writer and reader are one process.
    """
    with contextlib.suppress(ImportError):
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._get_write_results_queue = queue.Queue


def _first(problem: str | None) -> str | None:
    return next(filter(None, gather(problem)), None)


class Publisher:
    """Every rank makes the same calls. One that can fail returns why, the same on all ranks."""

    def __init__(self, session: Session, identity: dict[str, Any]) -> None:
        self._session, self._identity = session, identity
        self._job, self._launch = session.assignment.job, session.assignment.launch
        self.store = CheckpointStore(self._job.ckpt_dir)
        self.staging = self.store.staging(self._launch.generation)
        # The ranks that see this rank's checkpoint folder share out the work on it.
        self._index, self._count = dist.get_rank(), dist.get_world_size()
        if not self._launch.shared_checkpoints:
            self._index = session.assignment.place_on_node(dist.get_rank())
            self._count = self._job.nproc_per_node

    def staged(self, step: int) -> Path:
        return self.staging / self.store.path(step).name

    def verify(self, step: int) -> Manifest:
        def warn(error: OSError) -> None:
            self._session.notice(
                events.StorageFailed(f"Waiting for the checkpoint folder: {error}")
            )

        try:
            manifest = patiently(lambda: self._verify_own_share(step), warn)
        except OSError as error:
            raise StorageError(f"The checkpoint of step {step} cannot be read: {error}") from error
        on_any_rank(False)
        return manifest

    def _verify_own_share(self, step: int) -> Manifest:
        folder, manifest = self.store.path(step), self.store.read_manifest(step)
        if manifest is None:
            # The controller has just read it, so it is this node that does not see it now.
            raise StorageError(f"{folder} has no readable {MANIFEST}")
        for name in sorted(manifest.files)[self._index :: self._count]:
            file, saved = folder / name, manifest.files[name]
            if saved.crc32 is not None and checksum(file) != saved:
                raise StateError(f"{file} is not as it was saved")
        return manifest

    def write(self, step: int, state_bytes: int, save: Callable[[], object]) -> str | None:
        """`save` writes this rank's part of `staged(step)`, which adds about `state_bytes`."""
        needed = sum(gather(state_bytes)) + _SPARE_BYTES

        def prepare() -> None:
            shutil.rmtree(self.staged(step), ignore_errors=True)
            self.staged(step).mkdir(parents=True)
            self._witness(step).mkdir(exist_ok=True)
            if self._launch.shared_checkpoints and self._session.assignment.socket:
                self._await_fence()
            if (free := shutil.disk_usage(self.staging).free) < needed:
                raise OSError(f"it needs {needed:,} bytes, and {self.store.folder} has {free:,}")

        return self.once(prepare) or self.attempt(save)

    def still_there(self, step: int) -> bool:
        """Whether what was saved of this step has not been deleted since."""
        shared = self._launch.shared_checkpoints
        return not (shared and self.once((self.store.path(step) / MANIFEST).stat))

    def attempt(self, save: Callable[[], object]) -> str | None:
        """Run a part of Megatron's save."""
        with write_errors.noted(self.staging) as problems:
            save()
        return _first(next(iter(problems), None))

    def _witness(self, step: int) -> Path:
        """It is gone if the folder was deleted during the save, and then made again."""
        return self.staging / f"begun-{step}"

    def _await_fence(self) -> None:
        deadline = time.monotonic() + _FENCE_SECONDS
        while self.store.fenced_generation() < self._launch.generation:
            if time.monotonic() > deadline:
                raise OSError(f"{self.store.folder} has been deleted or replaced")
            time.sleep(0.1)

    def publish(
        self, step: int, plan: Plan, checksums: bool = True, any_split: bool = True
    ) -> str | None:
        """Without `checksums` the files are not read back, and the manifest has their sizes."""
        staged, sums = self.staged(step), {}
        problem = None
        try:
            written = sorted(path for path in staged.rglob("*") if path.is_file())
            # A network file system may report a full quota only now.
            for file in written[self._index :: self._count]:
                sync(file)
                sums[str(file.relative_to(staged))] = (
                    checksum(file) if checksums else FileSum(size=file.stat().st_size, crc32=None)
                )
        except OSError as error:
            problem = str(error)
        if problem := _first(problem):
            return problem
        manifest = Manifest(
            step=step,
            model=self._identity,
            layout=megatron_topology(),
            plan=plan,
            any_split=any_split,
            files={name: value for part in gather(sums) for name, value in part.items()},
        )
        return self.once(lambda: self._finish(manifest))

    def once(self, action: Callable[[], object]) -> str | None:
        """One rank acts for all that see its folder."""
        try:
            if self._index == 0:
                action()
        except OSError as error:
            return _first(str(error))
        return _first(None)

    def conclude(self, step: int, problem: str | None, began: float) -> None:
        """Tell the operator, and clear away a failed attempt. `began` is on the monotonic clock."""
        seconds = round(time.monotonic() - began, 3)
        if problem and self._index == 0:
            shutil.rmtree(self.staged(step), ignore_errors=True)
        if dist.get_rank() == 0 and problem:
            message = (
                f"The checkpoint of step {step} could not be saved: {problem}. Training goes on, "
                "and it is tried again"
            )
            self._session.notice(events.CheckpointFailed(message, step=step))
        elif dist.get_rank() == 0:
            self._session.notice(
                events.CheckpointSaved(f"Saved step {step}", step=step, seconds=seconds)
            )
        self._session.note_save(bool(problem), seconds)

    def _finish(self, manifest: Manifest) -> None:
        staged = self.staged(manifest.step)
        self._witness(manifest.step).rmdir()
        write_atomically(staged / MANIFEST, manifest.model_dump_json(indent=1))
        if self._launch.shared_checkpoints:
            self.store.publish(self._launch.generation, manifest.step)
            if self._job.trainer:
                with contextlib.suppress(OSError):
                    self.store.prune(self._launch.generation, self._job.settings.keep_checkpoints)
        else:
            # Copied together, the nodes' parts make a whole checkpoint.
            parts = self.store.folder / "parts"
            parts.mkdir(exist_ok=True)
            shutil.rmtree(parts / staged.name, ignore_errors=True)
            staged.rename(parts / staged.name)
