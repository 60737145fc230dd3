"""Let Megatron write its checkpoints in staging, and publish them through the fence."""

import functools
import time
from collections.abc import Callable
from pathlib import Path

from megatron.training import async_utils, checkpointing

from failslow.layout import Plan
from failslow.storage.checkpoints import TRACKER
from megatron_patches.publishing import Publisher
from megatron_patches.session import Session
from megatron_patches.stock.arguments import Arguments
from megatron_patches.stock.release import Call, saving_to


class Saves:
    """Every rank makes the same calls."""

    def __init__(self, session: Session, arguments: Arguments, plan: Callable[[], Plan]) -> None:
        self._session, self._args, self._plan = session, arguments.args, plan
        self._publisher = Publisher(session, arguments.identity)
        self._store, self._generation = self._publisher.store, session.assignment.launch.generation
        self._under_way: tuple[int, float] | None = None
        self.state_bytes = 0
        self.saved_step = arguments.resumes_after
        self.problem: str | None = None
        """Why the latest save failed."""
        if self.saved_step is not None:
            self._publisher.verify(self.saved_step)
        # Whoever Megatron tells of a checkpoint must find it in its place.
        self._listeners: list[Callable[[], object]] = []
        if wandb := getattr(checkpointing, "wandb_utils", None):
            tell = wandb.on_save_checkpoint_success
            wandb.on_save_checkpoint_success = functools.partial(self._put_off_wandb, tell)

    def save(self, call: Call) -> None:
        """In place of Megatron's save_checkpoint. A failure leaves training able to go on."""
        step, began = call.arguments["iteration"], time.monotonic()
        self.wait()
        if step == self.saved_step:
            self.problem = None
            return
        self._listeners = list(filter(None, [call.arguments.pop("on_saved", None)]))
        with saving_to(str(self._publisher.staging), call):
            self.problem = self._publisher.write(step, self.state_bytes, call.proceed)
        if self.problem:
            self._publisher.conclude(step, self.problem, began)
        else:
            self._under_way = (step, began)
            self._publish_if_written()

    def wait(self) -> None:
        """Finish an asynchronous save."""
        if self._under_way:
            async_utils.maybe_finalize_async_save(blocking=True)
            self._publish_if_written()

    def poll(self) -> None:
        """Call when Megatron has looked for finished saves, on which all ranks agree."""
        if self._under_way and self._written():
            with self._session.phase("save"):
                self._publish_if_written()

    def _written(self) -> bool:
        return not self._args.async_save or async_utils.is_empty_async_queue()

    def _publish_if_written(self) -> None:
        if not self._under_way or not self._written():
            return
        (step, began), self._under_way = self._under_way, None
        publisher = self._publisher
        # Rank 0 may still be adding its own files to the folder.
        publisher.once(lambda: None)
        self.problem = publisher.publish(step, self._plan(), checksums=not self._args.async_save)
        self.problem = self.problem or publisher.once(lambda: self._tidy(step))
        publisher.conclude(step, self.problem, began)
        if self.problem is None:
            self.saved_step = step
            for listener in self._listeners:
                listener()

    def _put_off_wandb(
        self, tell: Callable[..., None], checkpoint: str, tracker: str, folder: str, step: int
    ) -> None:
        if Path(folder) != self._publisher.staging:
            return tell(checkpoint, tracker, folder, step)
        paths = (self._store.path(step), self._store.folder / TRACKER, self._store.folder)
        self._listeners.append(functools.partial(tell, *map(str, paths), step))

    def _tidy(self, step: int) -> None:
        # A restart believes the tracker, so a save that cannot move it has failed.
        self._store.track(step)
        for file in [path for path in self._publisher.staging.iterdir() if path.is_file()]:
            file.replace(self._store.folder / file.name)
        # Megatron finds no earlier tracker in staging, and so leaves this rule of its own to us.
        interval = self._args.save_retain_interval
        earlier = next((each for each in self._store.steps() if each < step), 0)
        if interval and earlier and earlier % interval and self._store.manifest(earlier):
            self._store.remove(self._generation, earlier)
