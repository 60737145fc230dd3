"""What differs between the releases of Megatron that the hooks know.

A fork's version says little about its code, so differences are told by looking where they can be.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

from megatron.core.num_microbatches_calculator import update_num_microbatches
from megatron.core.package_info import __version__
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout
from megatron.training import global_vars, training

from failslow.config.megatron_release import release_of
from megatron_patches.adapters.megatron_lm import own_split

SKIPS_FROM = 0 if release_of(__version__) == "0.16" else 1
FLOPS = "num_floating_point_operations_so_far"
_COUNTERS = (
    "iteration",
    "consumed_train_samples",
    "skipped_train_samples",
    "consumed_valid_samples",
    FLOPS,
)
# Other ways to give a split in a model's config, which Megatron refuses beside a layout.
_OWN_SPLIT_IN_CONFIG = (
    "num_layers_in_first_pipeline_stage",
    "num_layers_in_last_pipeline_stage",
    *own_split.FLAGS[2:],
)
# `train` puts the model's and the optimizer's methods here, and asserts that it finds none.
_SET_BY_TRAIN = ("no_sync_func", "grad_sync_func", "param_sync_func", "grad_scale_func")


class Call:
    """A call to one of Megatron's functions, whose arguments go by name in every release."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: inspect.Signature,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._function, self._bound = function, signature.bind(*args, **kwargs)
        self.parameters = signature.parameters
        self.arguments = self._bound.arguments

    def proceed(self) -> Any:
        return self._function(*self._bound.args, **self._bound.kwargs)


def _train_state() -> Any:
    return global_vars.get_train_state() if hasattr(global_vars, "get_train_state") else None


def _loop_reads_arguments() -> bool:
    """0.20 has a train state and a run config, but as copies. From 0.21 they are what counts."""
    return not hasattr(_train_state(), "resume_iteration")


def counters() -> Any:
    """The object whose attributes count steps and samples."""
    return global_vars.get_args() if _loop_reads_arguments() else _train_state()


def capture_counters(step: int, flops: float) -> dict[str, Any]:
    """Up to 0.20, the loop keeps the step and the operations in local variables."""
    values = {name: getattr(counters(), name) for name in _COUNTERS}
    return values | {"iteration": step, FLOPS: flops}


def restore_counters(values: dict[str, Any]) -> None:
    for holder in filter(None, (counters(), _train_state())):
        vars(holder).update(values)
    if not _loop_reads_arguments():
        counters().resume_iteration = values["iteration"]
        counters().resume_num_floating_point_operations = values[FLOPS]
    update_num_microbatches(consumed_samples=values["consumed_train_samples"])


def setting(name: str) -> Any:
    """A setting of training's length or batch, which 0.21 completes apart from the arguments."""
    args = global_vars.get_args()
    return getattr(args if _loop_reads_arguments() else global_vars.get_run_config().train, name)


def checkpoint_settings() -> Any:
    """The object from which a save reads its format."""
    args = global_vars.get_args()
    return args if _loop_reads_arguments() else global_vars.get_run_config().checkpoint


def save_now(step: int, flops: float, loop: Mapping[str, Any]) -> None:
    """As the loop saves. `loop` holds the arguments of `train`, of which releases take more."""
    save = training.save_checkpoint_and_time
    taken = {name: loop[name] for name in inspect.signature(save).parameters if name in loop}
    save(step, **taken, **{FLOPS: flops})


def prepare_rebuild(setup: Call, layout: str) -> None:
    """Make `setup_model_and_optimizer` build this layout next.

    From 0.19 a model may be built from a config that the script made once. That is changed in
    place, since `pretrain` holds it too. The old model shares it, and cannot be used afterwards.
    """
    args = global_vars.get_args()
    _set_layout(args, layout, own_split.FLAGS)
    # Megatron keeps a save's plan there, which fits only the split that it was made for.
    for name in ("save_strategy", "load_strategy"):
        (setup.arguments.get("checkpointing_context") or {}).pop(name, None)
    # With it, a save's worker may keep the first model's tensors, and write those again.
    for holder in (args, checkpoint_settings()):
        holder.ckpt_assume_constant_structure = False
    model_config = getattr(setup.arguments.get("cfg_container"), "model", None)
    if config := getattr(model_config, "transformer", None):
        parsed = PipelineParallelLayerLayout.from_str(layout, config.pipeline_model_parallel_size)
        _set_layout(config, parsed, _OWN_SPLIT_IN_CONFIG)
        config.mtp_standalone = parsed.validate_layer_layout(
            config.num_layers, config.mtp_num_layers
        )
        for name in _SET_BY_TRAIN:
            setattr(config, name, None)


def _set_layout(holder: Any, layout: Any, flags: Sequence[str]) -> None:
    holder.pipeline_model_parallel_layout = layout
    for name in flags:
        if value := getattr(holder, name):
            setattr(holder, name, False if value is True else None)


@contextlib.contextmanager
def saving_to(folder: str, save: Call) -> Iterator[None]:
    if "save" in save.parameters:
        save.arguments["save"] = folder
        yield
        return
    with mock.patch.object(global_vars.get_args(), "save", folder):
        yield
