"""The agent's slow file work. Its own thread sends the heartbeats, and so never waits for any."""

import contextlib
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from failslow.protocol.worker_messages import handover_folder
from failslow.storage.checkpoints import CheckpointStore
from failslow.system.background import Background


class HandoverCleaner:
    """Deleting from memory takes about a second for every 4 GiB."""

    def __init__(self, memory_folder: Path, wake: Callable[[], None]) -> None:
        self._folder, self._wake = memory_folder, wake
        self._thread = Background("handovers")
        self._deletions: dict[Path, Future[None]] = {}

    @property
    def busy(self) -> bool:
        return not all(deletion.done() for deletion in self._deletions.values())

    def holds(self, generation: int) -> bool:
        folder = handover_folder(self._folder, generation)
        return folder not in self._deletions and folder.exists()

    def keep_only(self, generations: Collection[int]) -> None:
        kept = {handover_folder(self._folder, generation) for generation in generations}
        self._deletions = {path: each for path, each in self._deletions.items() if not each.done()}
        for folder in set(self._folder.glob("state-*")) - kept - self._deletions.keys():
            self._deletions[folder] = self._thread.submit(partial(shutil.rmtree, folder, True))
            self._deletions[folder].add_done_callback(lambda _: self._wake())


class SharingCheck:
    """Whether this node sees node 0's checkpoint folder. Once it has, that stands."""

    def __init__(self, store: CheckpointStore, wake: Callable[[], None]) -> None:
        self._store, self._wake = store, wake
        self._thread = Background("sharing")
        self._look: Future[None] | None = None
        self.shared = False

    def look(self, token: str) -> None:
        if token and not self.shared and (not self._look or self._look.done()):
            self._look = self._thread.submit(partial(self._find, token))

    def _find(self, token: str) -> None:
        with contextlib.suppress(OSError):
            if self._store.has_token(token):
                self.shared = True
                self._wake()
