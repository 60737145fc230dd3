"""What differs between the releases of Megatron that the hooks know.

A fork's version says little about its code, so differences are told by looking where they can be.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from megatron.core.num_microbatches_calculator import update_num_microbatches
from megatron.core.package_info import __version__
from megatron.training import global_vars, training

from failslow.config.megatron_release import release_of
from megatron_patches.adapters.hooked import notation
from megatron_patches.adapters.hooked.call import Call
from megatron_patches.patching.functions import returning, temporarily


class Differences(NamedTuple):
    """Those that cannot be told by looking."""

    skips_from: int = 1
    """What --iterations-to-skip calls the first step."""
    shifts: bool = True
    """Its step adds the losses up over the replicas, however many each has."""
    loads_a_pair: bool = True
    """`load_checkpoint` returns the step and the operations. Forks of older releases add more."""


# By the first release that each holds for.
_RELEASES = {
    (0, 17): Differences(),
    (0, 16): Differences(skips_from=0),
    (0, 0): Differences(skips_from=0, shifts=False, loads_a_pair=False),
}
_NUMBER = tuple(int(part) for part in release_of(__version__).split(".") if part.isdecimal())
RELEASE = next((each for first, each in _RELEASES.items() if first <= _NUMBER), Differences())

FLOPS = "num_floating_point_operations_so_far"
_COUNTERS = (
    "iteration",
    "consumed_train_samples",
    "skipped_train_samples",
    "consumed_valid_samples",
    FLOPS,
)
_SCHEDULE = "forward_backward_func"


def sampler() -> type | None:
    if not RELEASE.shifts:
        return None
    samplers = importlib.import_module("megatron.training.datasets.data_samplers")
    return samplers.MegatronPretrainingSampler


def step_before(step: Call) -> int:
    """`step` is a call of `train_step`, which is told its number from 0.16."""
    if "iteration" in step.arguments:
        return step.arguments["iteration"]
    return global_vars.get_args().curr_iteration


def schedule_of(step: Call) -> Callable[..., Any]:
    """Before 0.14, the step fetches its own."""
    return step.arguments.get(_SCHEDULE) or training.get_forward_backward_func()


def step_with(step: Call, schedule: Callable[..., Any]) -> Any:
    if _SCHEDULE in step.arguments:
        step.arguments[_SCHEDULE] = schedule
        return step.proceed()
    with temporarily(training, get_forward_backward_func=returning(schedule)):
        return step.proceed()


def not_loading() -> contextlib.AbstractContextManager[None]:
    """Set a model up in this, where a hook cannot stand in for `load_checkpoint`."""
    if RELEASE.loads_a_pair:
        return contextlib.nullcontext()
    return temporarily(global_vars.get_args(), load=None, pretrained_checkpoint=None)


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


def prepare_rebuild(setup: Call, split: dict[str, Any]) -> None:
    """Make `setup_model_and_optimizer` build with these arguments next."""
    args = global_vars.get_args()
    notation.set_in_arguments(args, split)
    context = setup.arguments.get("checkpointing_context") or {}
    notation.forget_save_plans(context, args, checkpoint_settings())
    # From 0.19 a model may be built from a config that the script made once.
    model = getattr(setup.arguments.get("cfg_container"), "model", None)
    if hasattr(model, "transformer"):
        notation.set_in_config(model, split)


@contextlib.contextmanager
def saving_to(folder: str, save: Call) -> Iterator[None]:
    if "save" in save.parameters:
        save.arguments["save"] = folder
        yield
        return
    with temporarily(global_vars.get_args(), save=folder):
        yield
