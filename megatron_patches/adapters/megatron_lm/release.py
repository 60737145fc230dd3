"""What differs between the releases of Megatron that the hooks know."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core.num_microbatches_calculator import update_num_microbatches
from megatron.core.package_info import __version__
from megatron.training import global_vars

from megatron_patches.patching.functions import PatchError

KNOWN_RELEASES = ("0.16", "0.21")
SKIPS_FROM = 0 if __version__.startswith("0.16.") else 1
FLOPS = "num_floating_point_operations_so_far"
_COUNTERS = (
    "iteration",
    "consumed_train_samples",
    "skipped_train_samples",
    "consumed_valid_samples",
    FLOPS,
)


def check_release() -> None:
    if ".".join(__version__.split(".")[:2]) not in KNOWN_RELEASES:
        known = " and ".join(KNOWN_RELEASES)
        raise PatchError(f"this is Megatron {__version__}, and failslow has hooks for {known}")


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


def counters() -> Any:
    """The object whose attributes count steps and samples. In 0.16 that is the arguments."""
    return getattr(global_vars, "get_train_state", global_vars.get_args)()


def capture_counters(step: int, flops: float) -> dict[str, Any]:
    """The loop of 0.16 keeps the step and the operations in local variables."""
    values = {name: getattr(counters(), name) for name in _COUNTERS}
    return values | {"iteration": step, FLOPS: flops}


def restore_counters(values: dict[str, Any]) -> None:
    state = counters()
    vars(state).update(values)
    if hasattr(state, "resume_iteration"):
        state.resume_iteration = state.iteration
        state.resume_num_floating_point_operations = values[FLOPS]
    update_num_microbatches(consumed_samples=state.consumed_train_samples)


def setting(name: str) -> Any:
    """A setting of training's length or batch, which 0.21 completes apart from the arguments."""
    if hasattr(global_vars, "get_run_config"):
        return getattr(global_vars.get_run_config().train, name)
    return getattr(global_vars.get_args(), name)


def checkpoint_settings() -> Any:
    """The object from which a save reads its format."""
    if hasattr(global_vars, "get_run_config"):
        return global_vars.get_run_config().checkpoint
    return global_vars.get_args()


@contextlib.contextmanager
def saving_to(folder: str, save: Call) -> Iterator[None]:
    if "save" in save.parameters:
        save.arguments["save"] = folder
        yield
        return
    args = global_vars.get_args()
    own, args.save = args.save, folder
    try:
        yield
    finally:
        args.save = own
