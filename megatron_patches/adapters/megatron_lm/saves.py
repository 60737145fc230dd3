"""Let Megatron write its checkpoints in staging, and publish them through the fence."""

import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from megatron.training import async_utils, checkpointing

from failslow.protocol import events
from failslow.storage.checkpoints import TRACKER
from failslow.topology.split import Plan
from megatron_patches.adapters.megatron_lm import own_split, repairs
from megatron_patches.adapters.megatron_lm.arguments import Arguments
from megatron_patches.adapters.megatron_lm.release import Call, saving_to
from megatron_patches.distributed.collectives import gather
from megatron_patches.runtime.session import Session
from megatron_patches.state import write_errors
from megatron_patches.state.checkpoints import Publisher


class _Save(NamedTuple):
    step: int
    began: float
    plan: Plan
    prunes: bool


class Saves:
    """Every rank makes the same calls."""

    def __init__(self, session: Session, arguments: Arguments, plan: Callable[[], Plan]) -> None:
        self._session, self._args, self._plan = session, arguments.args, plan
        self._arguments = arguments
        self._publisher = Publisher(session, arguments.identity)
        self._store, self._generation = self._publisher.store, session.assignment.launch.generation
        self._under_way: _Save | None = None
        self._late_problems: list[str] = []
        self._latest: Call | None = None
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

    def has(self, step: int) -> bool:
        """Whether that step is saved already. An asynchronous save is waited for."""
        self.wait()
        if there := step == self.saved_step and self._publisher.still_there(step):
            self.problem = None
        return there

    def save(self, call: Call, prunes: bool = True) -> None:
        """In place of Megatron's save_checkpoint. A failure leaves training able to go on."""
        step, began, publisher = call.arguments["iteration"], time.monotonic(), self._publisher
        if call is not self._latest:
            self._listeners = list(filter(None, [call.arguments.pop("on_saved", None)]))
        self._latest, self._late_problems = call, []
        reshardable = own_split.saves_reshardably(self._args) and not own_split.ties(self._args)
        with (
            self._arguments.with_own_split(),
            saving_to(str(publisher.staging), call),
            repairs.keeping_padding(call.arguments["optimizer"] if reshardable else None),
        ):
            self.problem = publisher.write(step, self.state_bytes, call.proceed)
        if self.problem:
            publisher.conclude(step, self.problem, began)
        else:
            self._under_way = _Save(step, began, self._plan(), prunes)
            self._publish_if_written()

    def can_write_elsewhere(self, call: Call) -> bool:
        """A non-persistent checkpoint is not staged, so it is begun only if its folder works."""
        args, step = self._args, call.arguments["iteration"]
        kind = call.arguments.get("non_persistent_ckpt") and args.non_persistent_ckpt_type
        if kind != "global":
            return True
        folder = Path(args.non_persistent_global_ckpt_dir or args.save)

        def try_writing() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"0")

        if (problem := self._publisher.once(try_writing)) and dist.get_rank() == 0:
            message = f"The non-persistent checkpoint of step {step} is left out: {problem}"
            self._session.notice(events.CheckpointFailed(message, step=step))
        return not problem

    def repeat_if_failed(self, step: int) -> str | None:
        """Try a failed save of this step again. Returns why it has still failed."""
        if self.problem and self._latest and self._latest.arguments["iteration"] == step:
            with self._session.phase("save"):
                self.save(self._latest)
                self.wait()
            return self.problem
        return None

    def wait(self) -> None:
        """Finish an asynchronous save."""
        if self._under_way:
            self._finalize(functools.partial(async_utils.maybe_finalize_async_save, blocking=True))
            self._publish_if_written()

    def poll(self, finalize: Callable[[], object]) -> None:
        """`finalize` is Megatron's look for finished saves, on which all ranks agree."""
        self._finalize(finalize)
        if self._under_way and self._written():
            with self._session.phase("save"):
                self._publish_if_written()

    def _finalize(self, finalize: Callable[[], object]) -> None:
        if not self._under_way:
            finalize()
            return
        with write_errors.noted(self._publisher.staging) as problems:
            finalize()
        self._late_problems += problems

    def _written(self) -> bool:
        return not self._args.async_save or async_utils.is_empty_async_queue()

    def _publish_if_written(self) -> None:
        if not self._under_way or not self._written():
            return
        save, self._under_way, publisher = self._under_way, None, self._publisher
        # Also a barrier: rank 0 may still be adding its own files to the folder.
        late = [problem for problems in gather(self._late_problems) for problem in problems]
        any_split = not own_split.ties(self._args)
        self.problem = (
            next(iter(late), None)
            or publisher.publish(save.step, save.plan, not self._args.async_save, any_split)
            or publisher.once(lambda: self._tidy(save))
        )
        publisher.conclude(save.step, self.problem, save.began)
        if self.problem is None:
            self.saved_step = save.step
            for listener in self._listeners:
                listener()

    def _put_off_wandb(
        self, tell: Callable[..., None], checkpoint: str, tracker: str, folder: str, step: int
    ) -> None:
        if Path(folder) != self._publisher.staging:
            return tell(checkpoint, tracker, folder, step)
        paths = (self._store.path(step), self._store.folder / TRACKER, self._store.folder)
        self._listeners.append(functools.partial(tell, *map(str, paths), step))

    def _tidy(self, save: _Save) -> None:
        step = save.step
        # A restart believes the tracker, so a save that cannot move it has failed.
        self._store.track(step)
        for file in [path for path in self._publisher.staging.iterdir() if path.is_file()]:
            file.replace(self._store.folder / file.name)
        # Megatron finds no earlier tracker in staging, and so leaves this rule of its own to us.
        interval = self._args.save_retain_interval if save.prunes else None
        earlier = next((each for each in self._store.steps() if each < step), 0)
        if interval and earlier and earlier % interval and self._store.manifest(earlier):
            self._store.remove(self._generation, earlier)
