"""The ways in which Megatron is told a split of the layers."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from megatron_patches.distributed.pipeline_layout import (
    LAYOUT,
    PATTERN,
    pipeline_layout,
    usual_parts,
)
from megatron_patches.training.splits import Splits

FLAGS = (
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
)
"""Megatron refuses these beside a layout or a pattern with a split."""
IN_CONFIG = ("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage", *FLAGS[2:])
"""Their names in a model's config."""
# The trainer puts the model's and the optimizer's methods here, and asserts that it finds none.
_SET_BY_TRAIN = ("no_sync_func", "grad_sync_func", "param_sync_func", "grad_scale_func")


def count_chunks(args: Any) -> int:
    return args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1)


def own_splits(args: Any) -> Splits:
    """The script's own split, and how to give another. `args` have been validated."""
    total, chunks = args.num_layers or 0, count_chunks(args)
    if args.pipeline_model_parallel_size == 1:
        return Splits(total)
    if pattern := getattr(args, PATTERN, None):
        segments = tuple(map(len, pattern.partition("/")[0].split("|")))
        own = segments if len(segments) > 1 else _by_flags(args)
        return Splits(total, own, arguments=functools.partial(_as_pattern, pattern))
    if not hasattr(args, LAYOUT):
        return Splits(total, _by_flags(args), arguments=_as_ends)
    if layout := getattr(args, LAYOUT):
        parsed = _layouts().parse_str_to_list(layout)
        parts = [[part.name for part in chunk] for chunk in parsed]
        own = tuple(each.count("decoder") for each in parts)
    else:
        own, parts = _by_flags(args), usual_parts(chunks, args.mtp_num_layers or 0)
    # All but the transformer layers stays where the script put it.
    return Splits(total, own, arguments=lambda layers: {LAYOUT: pipeline_layout(layers, parts)})


def obstacle(args: Any) -> str | None:
    """Why not every split can be given."""
    if hasattr(args, LAYOUT) or count_chunks(args) == args.pipeline_model_parallel_size <= 3:
        return None
    return "this Megatron can give only its first and its last stage a size of their own"


def switch_off(args: Any, name: str) -> bool:
    """Whether it was on."""
    if value := getattr(args, name, None):
        setattr(args, name, False if value is True else None)
    return bool(value)


def set_in_arguments(args: Any, values: dict[str, Any], flags: Sequence[str] = FLAGS) -> None:
    for name in flags:
        switch_off(args, name)
    for name, value in values.items():
        setattr(args, name, value)


def set_in_config(model: Any, values: dict[str, Any]) -> None:
    """In place, for a model that is built from a config. One built before is spoilt by this."""
    config = getattr(model, "transformer", model)
    set_in_arguments(config, dict.fromkeys(_SET_BY_TRAIN), IN_CONFIG)
    if PATTERN in values:
        setattr(model, PATTERN, values[PATTERN])
    else:
        layout = _layouts().from_str(values[LAYOUT], config.pipeline_model_parallel_size)
        config.mtp_standalone = layout.validate_layer_layout(
            config.num_layers, config.mtp_num_layers
        )
        setattr(config, LAYOUT, layout)


def forget_save_plans(context: dict[str, Any], *settings: Any) -> None:
    """Megatron keeps the plan of its first save, and a save's worker that model's tensors."""
    for name in ("save_strategy", "load_strategy"):
        context.pop(name, None)
    for holder in settings:
        holder.ckpt_assume_constant_structure = False


def _layouts() -> Any:
    """Releases before 0.13 lack it."""
    from megatron.core.transformer import pipeline_parallel_layer_layout

    return pipeline_parallel_layer_layout.PipelineParallelLayerLayout


def _by_flags(args: Any) -> tuple[int, ...]:
    """As Megatron would divide them."""
    stages, chunks = args.pipeline_model_parallel_size, count_chunks(args)
    first, last, embedding, loss = (getattr(args, name, None) for name in FLAGS)
    ends = {stage: n for stage, n in ((0, first), (stages - 1, last)) if n is not None}
    middle = (args.num_layers or 0) + bool(embedding) + bool(loss) - sum(ends.values())
    share = middle // max(1, stages - len(ends))
    counts = [ends.get(chunk % stages, share) // (chunks // stages) for chunk in range(chunks)]
    counts[0] -= bool(embedding)
    counts[-1] -= bool(loss)
    return tuple(counts)


def _as_pattern(pattern: str, layers: Sequence[int]) -> dict[str, Any]:
    main, slash, prediction = pattern.partition("/")
    symbols = iter(main.replace("|", ""))
    segments = ("".join(itertools.islice(symbols, count)) for count in layers)
    return {PATTERN: "|".join(segments) + slash + prediction}


def _as_ends(layers: Sequence[int]) -> dict[str, Any]:
    """One stage must be left to take the rest."""
    return dict(zip(FLAGS, [layers[0], layers[-1]][: len(layers) - 1], strict=False))
