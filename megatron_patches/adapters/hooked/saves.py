"""A call of the trainer's save_checkpoint, as the loop's save."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from megatron_patches.adapters.hooked import optimizer_repairs, own_split
from megatron_patches.adapters.hooked.arguments import Arguments
from megatron_patches.adapters.hooked.call import Call, wrap
from megatron_patches.state.checkpoints import Publisher
from megatron_patches.training.saves import Save

Redirect = Callable[[Call, Path | None], AbstractContextManager[object]]
"""Has the call write in this folder, or with None in its own."""


class CheckpointWriter:
    def __init__(self, arguments: Arguments, redirect: Redirect, keep: int = 0) -> None:
        """`keep` is how many checkpoints the trainer would leave, or 0 for all."""
        self._arguments, self._args = arguments, arguments.args
        self._redirect, self._keep = redirect, keep
        self._staging: Path | None = None
        self._put_off: list[Callable[[], object]] = []

    def save(self, call: Call, step: int, prunes: bool) -> Save:
        tidy = functools.partial(self._tidy, step, prunes)
        return Save(functools.partial(self.write, call), tidy, self._announce)

    def write(self, call: Call, folder: Path | None) -> None:
        args, self._staging, self._put_off = self._args, folder, []
        padded = folder and own_split.saves_reshardably(args) and not own_split.ties(args)
        optimizer = call.arguments["optimizer"] if padded else None
        with self._redirect(call, folder), optimizer_repairs.keeping_padding(optimizer):
            call.proceed()

    def tell_later(self, listener: Callable[[], object]) -> None:
        """Whoever the trainer tells of a checkpoint must find it in its place."""
        if self._staging:
            self._put_off.append(listener)
        else:
            listener()

    def put_off_trackers(self, *modules: Any) -> None:
        """Each has the trainer's function that tells W&B or the like of a checkpoint."""

        def put_off(call: Call) -> None:
            call.arguments.update({name: self.in_place(v) for name, v in call.arguments.items()})
            self.tell_later(call.proceed)

        for module in filter(None, modules):
            wrap(module, "on_save_checkpoint_success", put_off)

    def in_place(self, value: Any) -> Any:
        """Where a path in staging will be. Any other value stays."""
        if self._staging and isinstance(value, str) and Path(value).is_relative_to(self._staging):
            return str(self._arguments.ckpt_dir / Path(value).relative_to(self._staging))
        return value

    def _announce(self) -> None:
        self._staging = None
        while self._put_off:
            self._put_off.pop(0)()

    def _tidy(self, step: int, prunes: bool, publisher: Publisher) -> None:
        store, generation = publisher.store, publisher.generation
        # A restart believes the tracker, so a save that cannot move it has failed.
        store.track(step)
        for file in [path for path in publisher.staging.iterdir() if path.is_file()]:
            file.replace(store.folder / file.name)
        # The trainer finds no earlier checkpoint in staging, and so leaves its own rules to us.
        interval = getattr(self._args, "save_retain_interval", None) if prunes else None
        earlier = next((each for each in store.steps() if each < step), 0)
        if interval and earlier and earlier % interval and store.manifest(earlier):
            store.remove(generation, earlier)
        if self._keep and prunes:
            store.prune(generation, self._keep)
