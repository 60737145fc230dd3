"""Megatron-LM as the loop's trainer."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron.training import async_utils, checkpointing, global_vars, training

from megatron_patches.adapters.hooked.arguments import Arguments
from megatron_patches.adapters.hooked.call import Call
from megatron_patches.adapters.hooked.saves import CheckpointWriter
from megatron_patches.adapters.hooked.trainer import HookedTrainer
from megatron_patches.adapters.megatron_lm import release, repairs
from megatron_patches.adapters.megatron_lm.release import FLOPS, RELEASE
from megatron_patches.patching.functions import temporarily
from megatron_patches.runtime.channel import Channel
from megatron_patches.runtime.session import Session
from megatron_patches.training.trainer import AsyncSaves, Built, Length

_LENGTH = ("train_iters", "global_batch_size", "micro_batch_size")


class MegatronTrainer(HookedTrainer):
    _setup_call: Call

    def __init__(self, channel: Channel, arguments: Arguments) -> None:
        setup = arguments.setup()._replace(skips_from=RELEASE.skips_from)
        if arguments.args.async_save:
            wait = functools.partial(async_utils.maybe_finalize_async_save, blocking=True)
            setup = setup._replace(async_saves=AsyncSaves(async_utils.is_empty_async_queue, wait))
        if not RELEASE.shifts:
            setup.features.refuse(["rebalance"], "shifts need Megatron 0.16 or later")
        writer = CheckpointWriter(arguments, self._saving)
        writer.put_off_trackers(getattr(checkpointing, "wandb_utils", None))
        super().__init__(Session(channel), arguments, setup, writer)
        self._flops = 0.0
        training._TRAIN_START_TIME = self._first_start(training._TRAIN_START_TIME)

    def on_setup_model_and_optimizer(self, call: Call) -> Any:
        self._setup_call = call
        # The set-up derives it from --train-samples, and would then schedule by steps instead.
        self._steps_as_given = self._args.train_iters
        self._start(release.sampler(), lambda: release.counters().consumed_train_samples)
        return tuple(self._built)

    def on_load_checkpoint(self, call: Call) -> Any:
        return (0, 0) if self._from_memory else call.proceed()

    def on_train_step(self, call: Call) -> Any:
        proceed = functools.partial(release.step_with, call)
        return self._run_step(release.step_before(call), release.schedule_of(call), proceed)

    def on_save_checkpoint(self, call: Call) -> None:
        self._flops = call.arguments[FLOPS]
        self._save(call.arguments["iteration"], call)

    def on_checkpoint_and_decide_exit(self, call: Call) -> bool:
        self._flops = call.arguments[FLOPS]
        return self._decide_exit(call.arguments["iteration"], call)

    def build(self) -> Built:
        return self._keep(self._set_up())

    def train(self) -> Any:
        with repairs.unbroken_log(again=self._has_trained):
            return super().train()

    def length(self) -> Length:
        return Length(*map(release.setting, _LENGTH))

    def _loggers(self) -> tuple[Any, Any]:
        return global_vars.get_tensorboard_writer(), global_vars.get_wandb_writer()

    def _set_up(self) -> Built:
        with release.not_loading() if self._from_memory else contextlib.nullcontext():
            return Built(*self._setup_call.proceed())

    def _build_again(self, split: dict[str, Any]) -> Built:
        release.prepare_rebuild(self._setup_call, split)
        with temporarily(self._args, train_iters=self._steps_as_given):
            return self._set_up()

    def _counters(self) -> dict[str, Any]:
        return release.capture_counters(self.step, self._flops)

    def _set_counters(self, values: dict[str, Any]) -> None:
        release.restore_counters(values)

    def _read_step(self) -> None:
        counters = release.counters()
        self.step, self._flops = counters.iteration, getattr(counters, FLOPS)

    def _save_now(self) -> None:
        self._as_train_would(training.save_checkpoint_and_time, self.step, **{FLOPS: self._flops})

    def _interval_timer(self) -> Any:
        return global_vars.get_timers()("interval-time", log_level=0)

    @contextlib.contextmanager
    def _saving(self, call: Call, folder: Path | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._arguments.with_own_split())
            if folder:
                stack.enter_context(release.saving_to(str(folder), call))
            if on_saved := call.arguments.get("on_saved"):
                call.arguments["on_saved"] = functools.partial(self._writer.tell_later, on_saved)
                stack.callback(call.arguments.update, on_saved=on_saved)
            yield
