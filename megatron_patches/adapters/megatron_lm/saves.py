"""A call of Megatron's save_checkpoint, as the loop's save."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from megatron.training import checkpointing

from failslow.storage.checkpoints import TRACKER, CheckpointStore
from megatron_patches.adapters.megatron_lm import own_split, repairs
from megatron_patches.adapters.megatron_lm.arguments import Arguments
from megatron_patches.adapters.megatron_lm.release import Call, saving_to
from megatron_patches.state.checkpoints import Publisher
from megatron_patches.training.saves import Save


class CheckpointWriter:
    def __init__(self, arguments: Arguments, generation: int) -> None:
        self._arguments, self._args, self._generation = arguments, arguments.args, generation
        self._staging: Path | None = None
        # Whoever Megatron tells of a checkpoint must find it in its place.
        self._listeners: dict[str, Callable[[], object] | None] = {}
        if wandb := getattr(checkpointing, "wandb_utils", None):
            tell = wandb.on_save_checkpoint_success
            wandb.on_save_checkpoint_success = functools.partial(self._put_off_wandb, tell)

    def save(self, call: Call, prunes: bool) -> Save:
        tidy = functools.partial(self._tidy, call.arguments["iteration"], prunes)
        on_saved = call.arguments.get("on_saved")
        return Save(functools.partial(self.write, call, on_saved), tidy, self._announce)

    def write(
        self, call: Call, on_saved: Callable[[], object] | None = None, folder: Path | None = None
    ) -> None:
        args = self._args
        padded = folder and own_split.saves_reshardably(args) and not own_split.ties(args)
        if folder:
            self._staging, self._listeners = folder, {"script": on_saved}
            call.arguments.pop("on_saved", None)
        with (
            self._arguments.with_own_split(),
            saving_to(str(folder), call) if folder else nullcontext(),
            repairs.keeping_padding(call.arguments["optimizer"] if padded else None),
        ):
            call.proceed()

    def _put_off_wandb(
        self, tell: Callable[..., None], checkpoint: str, tracker: str, folder: str, step: int
    ) -> None:
        if Path(folder) != self._staging:
            return tell(checkpoint, tracker, folder, step)
        store = CheckpointStore(self._arguments.ckpt_dir)
        paths = (store.path(step), store.folder / TRACKER, store.folder)
        self._listeners["wandb"] = functools.partial(tell, *map(str, paths), step)

    def _announce(self) -> None:
        for listener in filter(None, self._listeners.values()):
            listener()

    def _tidy(self, step: int, prunes: bool, publisher: Publisher) -> None:
        store = publisher.store
        # A restart believes the tracker, so a save that cannot move it has failed.
        store.track(step)
        for file in [path for path in publisher.staging.iterdir() if path.is_file()]:
            file.replace(store.folder / file.name)
        # Megatron finds no earlier tracker in staging, and so leaves this rule of its own to us.
        interval = self._args.save_retain_interval if prunes else None
        earlier = next((each for each in store.steps() if each < step), 0)
        if interval and earlier and earlier % interval and store.manifest(earlier):
            store.remove(self._generation, earlier)
