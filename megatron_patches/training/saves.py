"""Let a trainer write its checkpoints in staging, and publish them through the fence."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from failslow.protocol import events
from failslow.topology.split import Plan
from megatron_patches.distributed.collectives import gather
from megatron_patches.runtime.session import Session
from megatron_patches.state import write_errors
from megatron_patches.state.checkpoints import Publisher
from megatron_patches.training.trainer import Setup


class Save(NamedTuple):
    write: Callable[[Path | None], object]
    """Into this folder in place of the checkpoint folder, or with None where the trainer would."""
    tidy: Callable[[Publisher], object] = lambda _: None
    """One rank calls it once the checkpoint is in its place. An OSError fails the save."""
    announce: Callable[[], object] = lambda: None
    """All ranks call it after that."""


class _Attempt(NamedTuple):
    step: int
    save: Save
    plan: Plan
    state_bytes: int
    began: float


class Saves:
    """Every rank makes the same calls. A failure leaves training able to go on."""

    def __init__(self, session: Session, setup: Setup) -> None:
        self._session, self._async = session, setup.async_saves
        self._any_split = not setup.features.tied_checkpoints
        self._publisher = Publisher(session, setup.identity)
        self._latest: _Attempt | None = None
        self._under_way = False
        self._late_problems: list[str] = []
        self.saved_step = setup.resumes_after
        self.problem: str | None = None
        """Why the latest save failed."""
        if self.saved_step is not None:
            self._publisher.verify(self.saved_step)

    def has(self, step: int) -> bool:
        """Whether that step is saved already. An asynchronous save is waited for."""
        self.wait()
        if there := step == self.saved_step and self._publisher.still_there(step):
            self.problem = None
        return there

    def save(self, step: int, save: Save, plan: Plan, state_bytes: int) -> None:
        began, publisher = time.monotonic(), self._publisher
        self._latest, self._late_problems = _Attempt(step, save, plan, state_bytes, began), []
        self.problem = publisher.write(step, state_bytes, lambda: save.write(publisher.staging))
        self._under_way = not self.problem
        if self.problem:
            publisher.conclude(step, self.problem, began)
        self._publish_if_written()

    def can_write_in(self, folder: Path, step: int) -> bool:
        """A non-persistent checkpoint is not staged, so it is begun only if its folder works."""

        def try_writing() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"0")

        if problem := self._publisher.once(try_writing):
            message = f"The non-persistent checkpoint of step {step} is left out: {problem}"
            self._session.notice_once(events.CheckpointFailed(message, step=step))
        return not problem

    def repeat_if_failed(self, step: int) -> str | None:
        """Try a failed save of this step again. Returns why it has still failed."""
        if not (self.problem and (last := self._latest) and last.step == step):
            return None
        with self._session.phase("save"):
            self.save(step, last.save, last.plan, last.state_bytes)
            self.wait()
        return self.problem

    def poll(self, finalize: Callable[[], object]) -> None:
        """`finalize` is the trainer's look for finished saves, on which all ranks agree."""
        self._finalize(finalize)
        if self._is_written():
            with self._session.phase("save"):
                self._publish_if_written()

    def wait(self) -> None:
        """Finish an asynchronous save."""
        if self._under_way and self._async:
            self._finalize(self._async.wait)
            self._publish_if_written()

    def _finalize(self, finalize: Callable[[], object]) -> None:
        if not self._under_way:
            finalize()
            return
        with write_errors.noted(self._publisher.staging) as problems:
            finalize()
        self._late_problems += problems

    def _is_written(self) -> bool:
        return self._under_way and (not self._async or self._async.done())

    def _publish_if_written(self) -> None:
        if not (self._latest and self._is_written()):
            return
        (step, save, plan, _, began), publisher = self._latest, self._publisher
        self._under_way = False
        # Also a barrier: rank 0 may still be adding its own files to the folder.
        late = [problem for problems in gather(self._late_problems) for problem in problems]
        self.problem = (
            next(iter(late), None)
            or publisher.publish(step, plan, not self._async, self._any_split)
            or publisher.once(lambda: save.tidy(publisher))
        )
        publisher.conclude(step, self.problem, began)
        if self.problem is None:
            self.saved_step = step
            save.announce()
