"""Find, publish and prune checkpoints.

A checkpoint is written in a staging folder, and becomes visible by two renames: into its
generation's fence folder, and from there into place. The controller renames the fence for each new
generation, so an old generation's first rename fails, however late it comes, without any lock.
"""

import contextlib
import re
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from failslow.errors import UserError
from failslow.protocol.message import StoredTopology
from failslow.protocol.snapshots import Holding
from failslow.storage import snapshots
from failslow.storage.files import names_in, numbers_in, patiently, sync, write_atomically
from failslow.topology.split import Plan

FORMAT = 1
MANIFEST = "failslow.json"
TRACKER = "latest_checkpointed_iteration.txt"
# Megatron 0.21 believes a copy of the newest checkpoint's train state before the tracker.
_TRAIN_STATE, _STATE_TRACKER = "train_state.pt", "latest_train_state.pt"
RUN_ID = "failslow_run_id.txt"
"""Not hidden, so that it is copied and deleted with the checkpoints."""
_UNTRACKED = re.compile(r"untracked-(\d+)-after-(\d+)")


class Fenced(Exception):
    """A newer generation owns the checkpoint folder."""


class FileSum(BaseModel):
    size: int
    crc32: int | None
    """None where reading the file back would have held up an asynchronous save."""


class Manifest(BaseModel):
    format: int = FORMAT
    step: int
    model: dict[str, Any]
    layout: StoredTopology
    plan: Plan
    files: dict[str, FileSum]
    any_split: bool = True
    """False if it loads only at the plan's split of the layers."""
    generation: int = 0
    """That of the workers that saved it, which orders it among snapshots. 0 if unknown."""


def checksum(path: Path) -> FileSum:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return FileSum(size=size, crc32=crc)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _read_word(path: Path) -> str | None:
    """An operator may have typed it."""
    data = _read(path)
    return None if data is None else data.decode("utf-8-sig", errors="replace").strip()


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.private = folder / ".failslow"

    def path(self, step: int) -> Path:
        return self.folder / f"iter_{step:07d}"

    def steps(self) -> list[int]:
        """The published checkpoints, newest first."""
        return numbers_in(self.folder, r"iter_(\d{7,})")

    def read_manifest(self, step: int) -> Manifest | None:
        """None if it is missing or torn. An error in reading it is raised, and proves neither."""
        try:
            return Manifest.model_validate_json((self.path(step) / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValidationError):
            return None

    def manifest(self, step: int) -> Manifest | None:
        """None if it cannot be had, for whatever reason."""
        try:
            return self.read_manifest(step)
        except OSError:
            return None

    def damage(self, step: int) -> str | None:
        """What is visibly wrong with a checkpoint. Workers compare the checksums as they load.

        Raises OSError if that cannot be told.
        """
        found = self._visible_damage(step)
        # Files are also missing when the whole folder has gone for a moment.
        self.path(step).stat()
        return found and self._visible_damage(step)

    def _visible_damage(self, step: int) -> str | None:
        manifest = self.read_manifest(step)
        if manifest is None:
            return f"{MANIFEST} is missing or unreadable"
        for name, expected in manifest.files.items():
            file = self.path(step) / name
            if not file.is_file():
                return f"{name} is missing"
            if (size := file.stat().st_size) != expected.size:
                return f"{name} has {size} bytes in place of {expected.size}"
        return None

    def tracker(self) -> str | None:
        """What Megatron's tracker file says, if there is one."""
        return _read_word(self.folder / TRACKER)

    def tracked_step(self) -> int | None:
        """No checkpoint beyond it counts. None if the tracker is missing or torn."""
        tracker = self.tracker()
        if tracker == "release":
            return 0
        if not (tracker and tracker.isdecimal()):
            return None
        # A crash may have come between the publishing of a checkpoint and its tracking. If the
        # tracker has changed since, that was the operator.
        tracked = min(int(tracker), self.step_of_state_tracker() or int(tracker))
        untracked = {int(mark[1]) for mark in self._untracked() if int(mark[2]) == tracked}
        return max([tracked, *(untracked & set(self.steps()))])

    def step_of_state_tracker(self) -> int | None:
        """The checkpoint of which Megatron's second tracker is a copy, if there is one."""
        if not (copy := _read(self.folder / _STATE_TRACKER)):
            return None
        return next((s for s in self.steps() if _read(self.path(s) / _TRAIN_STATE) == copy), None)

    def _untracked(self) -> list[re.Match[str]]:
        return list(filter(None, map(_UNTRACKED.fullmatch, self.private_names())))

    def run_id(self) -> str | None:
        return _read_word(self.folder / RUN_ID) or None

    def write_run_id(self, run_id: str) -> None:
        write_atomically(self.folder / RUN_ID, f"{run_id}\n")

    def has_manifest(self, step: int) -> bool:
        return (self.path(step) / MANIFEST).exists()

    def looks_complete(self, step: int, vouched_for: bool) -> bool:
        """For one that Megatron wrote alone. It touches its tracker only after a save, so even a
        torn tracker vouches for that."""
        folder = self.path(step)
        if any(folder.glob("mp_rank_*")):
            return vouched_for
        # PyTorch's distributed formats write their index last.
        indexed = (folder / ".metadata").is_file()
        return indexed or (vouched_for and (folder / "metadata.json").exists())

    def steps_in_parts(self) -> list[int]:
        """Saved by nodes that share no folder, newest first."""
        return CheckpointStore(self.folder / "parts").steps()

    def remove_snapshots(self, through_step: int) -> None:
        """Those that were stored here, once a checkpoint has outdated them."""
        snapshots.remove_stored(self.folder, through_step)

    def stored_snapshots(self) -> list[Holding]:
        return snapshots.describe_stored(self.folder)

    def snapshot_steps(self) -> list[int]:
        return snapshots.stored_steps(self.folder)

    def has_first_share(self, step: int) -> bool:
        return snapshots.stored_on(self.folder, step, 0).exists()

    def set_snapshot_aside(self, step: int) -> Path:
        return snapshots.set_aside(self.folder, step)

    def has_set_aside(self) -> bool:
        return bool(self.damaged_steps())

    def damaged_steps(self) -> list[int]:
        return numbers_in(self.folder, r"iter_(\d{7,})\.damaged-.*")

    def private_names(self) -> list[str]:
        return names_in(self.private)

    def read_private(self, name: str) -> bytes:
        return (self.private / name).read_bytes()

    def write_private(self, name: str, text: str) -> None:
        write_atomically(self.private / name, text, durable=False)

    def set_aside(self, step: int) -> Path:
        target = self.path(step).with_suffix(f".damaged-{time.time_ns()}")
        return self.path(step).rename(target)

    def pass_over(self, generation: int, after: int, step: int) -> dict[int, Path]:
        """The run has gone back to `after`, and is about to publish `step`. Nothing is deleted.

        What Megatron wrote alone is moved only if it is in the way.
        """
        moved = {}
        for each in self.steps():
            if each > after and (each == step or self.has_manifest(each)):
                self._raise_if_fenced(generation)
                aside = self.path(each).with_suffix(f".set-aside-{time.time_ns()}")
                moved[each] = self.path(each).rename(aside)
        return moved

    def check_model(self, identity: dict[str, Any]) -> None:
        """Refuse a folder that the bundled trainer could not resume from. Changes nothing."""
        try:
            manifests = patiently(lambda: list(filter(None, map(self.read_manifest, self.steps()))))
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename}: {error.strerror}. It was left as it is. Check its "
                "file system, or choose another --ckpt-dir."
            ) from error
        advice = "It was left as it is. Choose another --ckpt-dir"
        if not manifests and (self.steps() or (self.folder / TRACKER).exists()):
            raise UserError(
                f"{self.folder} holds, or once held, checkpoints, but none with a readable "
                f"{MANIFEST}. {advice}."
            )
        for manifest in manifests:
            if manifest.format > FORMAT:
                raise UserError(f"{self.folder} is from a newer failslow. {advice}, or upgrade.")
            if different := [
                f"{name} {manifest.model.get(name)} there and {value} here"
                for name, value in identity.items()
                if manifest.model.get(name) != value
            ]:
                raise UserError(
                    f"{self.folder} holds a checkpoint of another model ({'; '.join(different)}). "
                    f"{advice}, or use that model's settings."
                )

    def _fence(self, generation: int) -> Path:
        return self.private / f"fence-{generation}"

    def fenced_generation(self) -> int:
        return max(numbers_in(self.private, r"fence-(\d+)"), default=0)

    def hand_fence_to(self, generation: int) -> None:
        fence = self._fence(generation)
        if current := self.fenced_generation():
            # A rename needs no space, so this works on a full disk.
            self._fence(current).rename(fence)
        else:
            fence.mkdir(parents=True)
        for leftover in (*fence.iterdir(), *self.private.glob("staging-*")):
            if leftover != self.staging(generation):
                shutil.rmtree(leftover, ignore_errors=True)

    def staging(self, generation: int) -> Path:
        """Where a generation writes `iter_N` folders before it publishes them."""
        return self.private / f"staging-{generation}"

    def publish(self, generation: int, step: int) -> Path:
        """Make a fully written checkpoint visible, and point Megatron's tracker at it."""
        target = self.path(step)
        staged = self.staging(generation) / target.name
        sync(staged)
        fenced = self._through_fence(generation, staged, target.name)
        self._mark_untracked(step)
        replaced = None
        if target.exists():
            replaced = self._through_fence(generation, target, "replaced")
        try:
            fenced.rename(target)
        except FileNotFoundError as error:
            self._raise_if_fenced(generation, error)
            raise
        sync(self.folder)
        # The checkpoint stands without the tracker, which the controller repairs.
        with contextlib.suppress(OSError):
            self.track(step)
        if replaced:
            shutil.rmtree(replaced, ignore_errors=True)
        return target

    def _mark_untracked(self, step: int) -> None:
        if (tracker := self.tracker()) and tracker.isdecimal():
            for mark in self._untracked():
                if int(mark[2]) != int(tracker):
                    (self.private / mark[0]).unlink(missing_ok=True)
            (self.private / f"untracked-{step}-after-{tracker}").touch()

    def track(self, step: int) -> None:
        if train_state := _read(self.path(step) / _TRAIN_STATE):
            write_atomically(self.folder / _STATE_TRACKER, train_state)
        else:
            (self.folder / _STATE_TRACKER).unlink(missing_ok=True)
        write_atomically(self.folder / TRACKER, str(step))
        for mark in self._untracked():
            (self.private / mark[0]).unlink(missing_ok=True)

    def prune(self, generation: int, keep: int) -> None:
        tracked = self.tracked_step()
        for step in [each for each in self.steps() if tracked is None or each <= tracked][keep:]:
            self.remove(generation, step)

    def remove(self, generation: int, step: int) -> None:
        old = self._through_fence(generation, self.path(step), f"pruned-{step}")
        shutil.rmtree(old, ignore_errors=True)

    def _through_fence(self, generation: int, folder: Path, name: str) -> Path:
        try:
            return folder.rename(self._fence(generation) / name)
        except FileNotFoundError as error:
            self._raise_if_fenced(generation, error)
            raise

    def _raise_if_fenced(self, generation: int, error: OSError | None = None) -> None:
        """A fence is also missing from a folder that has been deleted."""
        if self.fenced_generation() > generation:
            raise Fenced(f"generation {generation} may no longer publish") from error

    def write_token(self, token: str) -> None:
        """Name a file for the token, as a new name shows through NFS's caches sooner."""
        self.private.mkdir(parents=True, exist_ok=True)
        if old := next(self.private.glob("token-*"), None):
            old.rename(self.private / f"token-{token}")
        else:
            (self.private / f"token-{token}").touch()

    def has_token(self, token: str) -> bool:
        return any(path.name == f"token-{token}" for path in self.private.glob("token-*"))
