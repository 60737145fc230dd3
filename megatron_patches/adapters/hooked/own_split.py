"""Checkpoints that are tied to a split, and so must be written at the script's own."""

import sys
from pathlib import Path
from typing import Any

from failslow.errors import UserError
from failslow.storage.checkpoints import CheckpointStore, Manifest
from failslow.storage.files import patiently

# Of Megatron's formats, only torch_dist numbers the layers across stages. It writes this file.
_GLOBAL_NAMES = "metadata.json"


def ties(args: Any) -> str:
    """Why this job's checkpoints load only at the split that wrote them, if so."""
    if not args.save:
        return ""
    if args.ckpt_format != "torch_dist":
        return f"checkpoints in --ckpt-format {args.ckpt_format} load only at their own split"
    if args.no_save_optim:
        return ""
    if getattr(args, "use_precision_aware_optimizer", False):
        return "the precision-aware optimizer's checkpoints load only at their own split"
    if args.use_distributed_optimizer and not saves_reshardably(args):
        return (
            "without --dist-ckpt-optim-fully-reshardable the distributed optimizer's checkpoints "
            "load only at their own split"
        )
    return ""


def saves_reshardably(args: Any) -> bool:
    return bool(getattr(args, "dist_ckpt_optim_fully_reshardable", False))


def of_checkpoint(args: Any, chunks: int) -> tuple[int, ...]:
    """The only split at which the checkpoint to load can be read, if its manifest names one."""
    folder, weights_only = args.load, args.finetune or args.no_load_optim or args.skip_train
    step = args.ckpt_step or None
    if not (manifest := _manifest(folder, step)) and not _tracks(folder):
        folder, weights_only = args.pretrained_checkpoint, True
        manifest = _manifest(folder, step)
    if not manifest or manifest.any_split or manifest.layout.pp == 1:
        return ()
    by_stage = _GLOBAL_NAMES not in manifest.files
    split = manifest.plan.layers
    if not split or (weights_only and not by_stage):
        return ()
    if (len(split), sum(split)) == (chunks, args.num_layers):
        return split
    if by_stage:
        raise UserError(
            f"The checkpoint in {folder} has the layers {list(split)}, and its format loads at no "
            f"other split. This job has {args.num_layers} layers in {chunks} chunk(s). Give it "
            "that run's pipeline settings."
        )
    return ()  # Megatron says itself what it cannot load.


def _tracks(folder: str | None) -> bool:
    return bool(folder and patiently(CheckpointStore(Path(folder)).tracker))


def _manifest(folder: str | None, step: int | None) -> Manifest | None:
    if not folder or not Path(folder).is_dir():
        return None
    store = CheckpointStore(Path(folder))
    tracker = patiently(store.tracker) or ""
    loader = sys.modules.get("megatron.training.checkpointing")
    if step is None and hasattr(loader, "get_checkpoint_train_state_filename"):
        step = patiently(store.step_of_state_tracker)
    if step is None and not tracker.isdecimal():
        return None
    return patiently(lambda: store.read_manifest(int(tracker) if step is None else step))
