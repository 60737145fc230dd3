"""What each container of a Modal cluster does.

A container sees another's writes to a volume only after a commit there and a reload here. To
failslow the folder is therefore not shared, and each node saves its own part of a checkpoint. The
parts meet on the volume, and are put in place before the next attempt.
"""

import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

GLOBAL_BATCH_SIZE = 512
"""The same for any number of nodes, so that more nodes give the same training sooner."""
GRACE_SECONDS = 20
"""Modal allows a preempted container 30 seconds, and the commit needs some of them."""
_FINISHED, _BAD_INPUT = 0, 2
_START_SECONDS, _COMMIT_SECONDS = 900, 300


class Volume(Protocol):
    def commit(self) -> None: ...

    def reload(self) -> None: ...


@dataclass(frozen=True)
class Node:
    rank: int
    addresses: Sequence[str]
    attempt: str
    """The same on all nodes, and new for each try."""
    folder: Path
    volume: Volume

    def train(self, arguments: Sequence[str]) -> int:
        """Returns an exit code that another try would not change, or raises for Modal to retry."""
        if self.rank == 0:
            self.volume.reload()
            publish_parts(self.folder / "checkpoints")
            shutil.rmtree(self.folder / "attempts", ignore_errors=True)
            self._announce("ready")
        elif not self._await(["ready"], _START_SECONDS):
            raise TimeoutError("Node 0 did not prepare the volume")
        supervisor = subprocess.Popen(self.command(arguments))
        try:
            supervisor.wait()
        finally:
            # A preemption or a cancellation arrives here as an exception.
            supervisor.terminate()
            code = supervisor.wait()
            self._announce(f"done{self.rank}")
        if self.rank == 0:
            # Modal ends all containers once one fails, so the others' parts must be in first.
            self._await([f"done{rank}" for rank in range(len(self.addresses))], _COMMIT_SECONDS)
            if code not in (_FINISHED, _BAD_INPUT):
                raise RuntimeError(f"failslow-run exited with {code}; see {self.folder}/latest")
        return code

    def command(self, arguments: Sequence[str]) -> list[str]:
        """Later flags win, so `arguments` can change any of these."""
        flags = {
            "--nnodes": len(self.addresses),
            "--node-rank": self.rank,
            "--master-addr": self.addresses[0],
            "--logdir": self.folder,
            "--grace": GRACE_SECONDS,
        }
        if "--" not in arguments:
            flags["--global-batch-size"] = GLOBAL_BATCH_SIZE
        if len(self.addresses) > 1:
            # Only a new attempt can see the newest checkpoint whole.
            flags["--max-restarts"] = 0
        return ["failslow-run", *(f"{flag}={value}" for flag, value in flags.items()), *arguments]

    def _marker(self, name: str) -> Path:
        return self.folder / "attempts" / f"{self.attempt}.{name}"

    def _announce(self, name: str) -> None:
        self._marker(name).parent.mkdir(parents=True, exist_ok=True)
        self._marker(name).touch()
        self.volume.commit()

    def _await(self, names: Sequence[str], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.volume.reload()
            if all(self._marker(name).exists() for name in names):
                return True
            time.sleep(1)
        return False


def publish_parts(checkpoints: Path) -> None:
    """Move each checkpoint whose parts have all arrived to where failslow looks for it."""
    # Only the containers have failslow, and `modal run` imports this file locally too.
    from failslow.storage.checkpoints import CheckpointStore

    parts, store = CheckpointStore(checkpoints / "parts"), CheckpointStore(checkpoints)
    for step in parts.steps():
        if not parts.damage(step) and not store.path(step).exists():
            parts.path(step).rename(store.path(step))
