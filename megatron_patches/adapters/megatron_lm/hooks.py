"""Where Megatron's training loop is patched. Either every hook goes in, or none does."""

import contextlib
import functools
import inspect
import os
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import megatron.training
from megatron.core.package_info import __version__
from megatron.core.pipeline_parallel import schedules
from megatron.training import arguments as megatron_arguments
from megatron.training import initialize, training

from failslow.config.megatron_release import Megatron, why_untested
from failslow.errors import UserError
from failslow.protocol import events
from failslow.protocol.actions import REFUSABLE
from failslow.protocol.capabilities import TrainerInfo, expected_capabilities
from failslow.protocol.reports import Notice
from failslow.protocol.worker_messages import ASSIGNMENT_VARIABLE, Ready
from failslow.system import signals
from megatron_patches.adapters import pytorch
from megatron_patches.adapters.megatron_lm.arguments import Arguments, flags_without_hooks
from megatron_patches.adapters.pytorch.recorder import Recorder
from megatron_patches.patching.functions import PatchError, require
from megatron_patches.patching.hook_set import HookSet
from megatron_patches.profiling import gloo_probe
from megatron_patches.runtime.channel import get_channel

# The functions of `training` that the trainer's `on_` methods stand in for, each with the
# parameters that its method relies on.
_LOOP = {
    "setup_model_and_optimizer": (),
    "load_checkpoint": (),
    "build_train_valid_test_data_loaders": (),
    "train": ("model", "optimizer", "opt_param_scheduler", "config", "checkpointing_context"),
    "train_step": ("forward_backward_func", "iteration"),
    "evaluate_and_print_results": (),
    "save_checkpoint": ("iteration", "non_persistent_ckpt"),
    "maybe_finalize_async_save": ("blocking",),
    "checkpoint_and_decide_exit": ("iteration", "num_floating_point_operations_so_far"),
}
_ALSO_NEEDED = (
    (training, "pretrain"),
    (training, "initialize_megatron", "allow_no_cuda"),
    (training, "save_checkpoint_and_time", "train_data_iterator"),
    (training, "force_param_sync"),
    (initialize, "_initialize_distributed"),
    (megatron_arguments, "parse_args"),
    (megatron_arguments, "validate_args", "args", "defaults"),
    (schedules, "forward_step", "forward_step_func", "num_microbatches"),
    (schedules, "backward_step", "output_tensor"),
)
# A script gets to Megatron's loop through one of these. The other hooks wait until then, so that
# its own patches find Megatron's functions, and ours go around them.
_ENTRANCES = ("pretrain", "initialize_megatron", "parse_args", "validate_args")
_EACH_STEP = ("train_step", "checkpoint_and_decide_exit", "maybe_finalize_async_save")
_GLOBALS_NEEDED = ("get_timers", "get_tensorboard_writer", "get_wandb_writer")
# Parsed arguments that are read later, some only at a save, when it is too late to stand down.
_ARGUMENTS_NEEDED = """
    async_save ckpt_convert_format ckpt_format cuda_graph_impl dataloader_type
    expert_model_parallel_size fp8 microbatch_group_size_per_vp_stage mtp_num_layers
    non_persistent_ckpt_type num_experts pipeline_model_parallel_layout
    save_retain_interval use_distributed_optimizer use_precision_aware_optimizer
"""


class Hooks:
    """Making one patches Megatron. It needs no rank until `enter_worker`."""

    def __init__(self, await_rank: Callable[[], None], on_cpu: Callable[[], None]) -> None:
        self._await_rank, self._on_cpu = await_rank, on_cpu
        self._obstacle = ""
        self._entered = self._in_pretrain = self._stood_down = False
        self._arguments: Arguments | None = None
        self._trainer: Any = None
        self._hook_set = HookSet()
        try:
            # In an unknown release, even what these modules import may be gone.
            from megatron.training import global_vars

            from megatron_patches.adapters.megatron_lm import release, repairs, trainer

            for name, parameters in _LOOP.items():
                require(training, name, *parameters)
            for owner, name, *parameters_needed in _ALSO_NEEDED:
                require(owner, name, *parameters_needed)
            for name in _GLOBALS_NEEDED:
                require(global_vars, name)
            repairs.check()
        except (PatchError, ImportError) as error:
            self._obstacle = _unexpected(error)
            return
        self._call, self._repairs, self._new_trainer = (
            release.Call,
            repairs,
            trainer.MegatronTrainer,
        )
        self._patch()

    def enter_worker(self) -> None:
        entered, self._entered = self._entered, True
        if entered:
            return
        job = get_channel().assignment.job
        if self._obstacle:
            added = flags_without_hooks(get_channel().assignment, sys.argv)
            sys.argv += added
            return self._stand_down(self._obstacle, added)
        if job.device == "cpu":
            self._on_cpu()
            if job.settings.probe:
                gloo_probe.install()

    def _patch(self) -> None:
        for name in _LOOP:
            self._add(name, functools.partial(self._in_loop, name), training)
        self._add("pretrain", self._pretrain, training, megatron.training)
        self._add("initialize_megatron", self._initialize, training, initialize, megatron.training)
        self._add("_initialize_distributed", self._join_ranks, initialize)
        self._add("parse_args", self._parse, megatron_arguments, initialize)
        self._add("validate_args", self._validate, megatron_arguments, initialize)
        self._hook_set.apply(_ENTRANCES)
        self._repairs.use_installed_helpers()
        self._repairs.mend_distributed_optimizer(self._wrap)

    def _add(self, name: str, hook: Callable[[Any], Any], *owners: Any) -> None:
        def hooked(*call: Any) -> Any:
            if name not in _EACH_STEP:
                self._await_rank()
                # The script may have replaced a function since the last look.
                self._hook_set.apply()
            return hook(self._call(*call))

        self._hook_set.add(name, owners, hooked)

    def _wrap(self, owner: Any, name: str, hook: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        signature = inspect.signature(original)

        @functools.wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(self._call(original, signature, args, kwargs))

        setattr(owner, name, hooked)

    def _in_loop(self, name: str, call: Any) -> Any:
        return getattr(self._trainer, f"on_{name}")(call) if self._trainer else call.proceed()

    def _parse(self, call: Any) -> Any:
        try:
            return call.proceed()
        except SystemExit as ending:
            # Trying again would not help. Argparse has written the details to the log.
            if ending.code:
                raise UserError("Megatron cannot parse the script's arguments") from None
            raise

    def _validate(self, call: Any) -> Any:
        with self._standing_down_if_changed():
            for name in _ARGUMENTS_NEEDED.split():
                getattr(call.arguments["args"], name)
            arguments = Arguments(call.arguments["args"], get_channel().assignment)
            arguments.before_validation(call.arguments.get("defaults", {}))
        if self._stood_down:
            return call.proceed()
        try:
            result = call.proceed()
        except AssertionError as error:
            if not str(error):
                raise
            raise UserError(f"Megatron refuses the script's arguments: {error}") from error
        with self._standing_down_if_changed():
            arguments.after_validation()
            self._arguments = arguments
        return result

    @contextlib.contextmanager
    def _standing_down_if_changed(self) -> Iterator[None]:
        """A fork may lack one of the arguments that the hooks read."""
        try:
            yield
        except AttributeError as error:
            if not isinstance(error.obj, Namespace):
                raise
            self._stand_down(_unexpected(f"it has no argument {error.name}"))

    def _pretrain(self, call: Any) -> Any:
        self._in_pretrain = True
        self._repairs.tolerate_progress_log_errors(self._wrap)
        result = call.proceed()
        if self._trainer:
            self._trainer.loop.finish()
        return result

    def _initialize(self, call: Any) -> Any:
        if get_channel().assignment.job.device == "cpu":
            call.arguments["allow_no_cuda"] = True
        return call.proceed()

    def _join_ranks(self, call: Any) -> Any:
        result = call.proceed()
        if not self._in_pretrain:
            self._stand_down("the script sets Megatron up outside of pretrain()")
        elif not self._arguments:
            self._stand_down("its settings do not come from Megatron's command line")
        elif call.arguments.get("skip_model_parallel_init"):
            self._stand_down("the script makes its own process groups")
        elif getattr(self._arguments.args, "inprocess_restart", False):
            self._stand_down("--inprocess-restart restarts it from within")
        elif unfit := _unfit_replacement():
            self._stand_down(unfit)
        elif not self._stood_down:
            self._trainer = self._new_trainer(get_channel(), self._arguments)
            Recorder.superseded = True
            _say_if_untested()
        return result

    def _stand_down(self, why: str, added: Sequence[str] = ()) -> None:
        """Leave the job to the hooks that any PyTorch script gets."""
        stood_down, self._stood_down = self._stood_down, True
        if stood_down:
            return
        channel = get_channel()
        job = channel.assignment.job
        if job.kind == "megatron":
            # The agent took this job for one that can be asked to stop.
            capabilities = expected_capabilities(job).refined(dict.fromkeys(REFUSABLE, why), False)
            topology = channel.assignment.launch.topology
            trainer_info = TrainerInfo(topology=topology, capabilities=capabilities)
            channel.send(Ready(trainer_info=trainer_info))
            _restore_stop_signals()
        if channel.rank == 0:
            message = (
                f"Megatron's loop is not hooked, as {why}. The job gets logs, hang warnings and "
                "slow-rank detection, and no remedies"
            )
            message += f". Added: {shlex.join(added)}" if added else ""
            channel.send(Notice.of(events.MegatronNotHooked(message)))
        pytorch.install()


def _unfit_replacement() -> str | None:
    for name, needed in _LOOP.items():
        parameters = inspect.signature(getattr(training, name)).parameters
        passes_on = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
        if not passes_on and (missing := [each for each in needed if each not in parameters]):
            return f"the script replaces {name} with a function that takes no {missing[0]}"
    return None


def _say_if_untested() -> None:
    channel = get_channel()
    found = Megatron(__version__, Path(schedules.__file__).parents[3], has_training=True)
    if channel.rank == 0 and (why := why_untested(found, calls_pretrain=True)):
        message = (
            f"Megatron {found.version} in {found.folder} is untested: {why}. It is hooked, as it "
            "has the functions that the hooks need. Try the remedies on a short run first"
        )
        channel.send(Notice.of(events.MegatronUntested(message, version=found.version)))


def _unexpected(difference: object) -> str:
    return f"this Megatron {__version__} is not as the hooks expect: {difference}"


def _restore_stop_signals() -> None:
    """A preloading process makes them do nothing. A handler of the script's own stays."""
    for number in signals.WORKER_STOP_SIGNALS:
        if getattr(signal.getsignal(number), "__module__", None) == signals.__name__:
            signal.signal(number, signal.SIG_DFL)
    signals.publish_handlers(os.path.dirname(os.environ[ASSIGNMENT_VARIABLE]))
