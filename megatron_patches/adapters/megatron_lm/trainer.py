"""Megatron-LM as the loop's trainer. Each `on_` method stands in for a function of Megatron's."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import get_model_config
from megatron.training import async_utils, global_vars
from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

from failslow.errors import UserError
from failslow.protocol import events
from megatron_patches.adapters.megatron_lm import release, repairs
from megatron_patches.adapters.megatron_lm.arguments import Arguments
from megatron_patches.adapters.megatron_lm.release import FLOPS, Call
from megatron_patches.adapters.megatron_lm.results import Results
from megatron_patches.adapters.megatron_lm.saves import CheckpointWriter
from megatron_patches.runtime.channel import Channel
from megatron_patches.runtime.session import Session
from megatron_patches.state.keeper import Progress
from megatron_patches.training import loader_signals
from megatron_patches.training.loop import Loop
from megatron_patches.training.trainer import AsyncSaves, Built, Length, StepResult


class MegatronTrainer:
    """Make one once the process groups exist."""

    _built: Built
    _setup_call: Call
    _train_call: Call

    def __init__(self, channel: Channel, arguments: Arguments) -> None:
        self._arguments, self._args = arguments, arguments.args
        session = self._session = Session(channel)
        launch = channel.assignment.launch
        self.step, self._flops = 0, 0.0
        self._from_memory = bool(launch.resume.snapshot)
        self._megatron_exits = self._has_trained = False
        self._results = Results(session)
        self._writer = CheckpointWriter(arguments, launch.generation)
        if arguments.describe():
            session.say(events.MegatronArguments(f"Megatron's arguments. {arguments.describe()}"))
        if self._args.save:
            session.catch_stop_signals()
        setup = arguments.setup()._replace(skips_from=release.SKIPS_FROM)
        if self._args.async_save:
            wait = functools.partial(async_utils.maybe_finalize_async_save, blocking=True)
            setup = setup._replace(async_saves=AsyncSaves(async_utils.is_empty_async_queue, wait))
        self.loop = Loop(session, self, setup)
        repairs.keep_start_time(channel.assignment.memory_folder)

    def on_setup_model_and_optimizer(self, call: Call) -> Any:
        self._setup_call = call
        built = self.loop.start()
        self._balance = self.loop.balance(
            MegatronPretrainingSampler, lambda: release.counters().consumed_train_samples
        )
        return tuple(built)

    def on_load_checkpoint(self, call: Call) -> Any:
        if self._from_memory:
            return (0, 0)
        if self._arguments.resumes_after is not None:
            # After a NaN, Megatron saves a half-finished diagnosis too. Resuming that only fails.
            get_rerun_state_machine().validate_state_dict = lambda *_, **__: False
        return call.proceed()

    def on_build_train_valid_test_data_loaders(self, call: Call) -> Any:
        loader, *others = call.proceed()
        loader_signals.shield([loader, others])
        return (self._balance.adopt(loader), *others)

    def on_train(self, call: Call) -> Any:
        self._train_call = call
        return self.loop.run()

    def on_train_step(self, call: Call) -> Any:
        # Its loop may have skipped steps since it last told its number.
        self.step = call.arguments["iteration"]
        self.loop.before_step()
        schedule = self._balance.schedule(call.arguments["forward_backward_func"])
        result = self._results.run_step(call, schedule, self.loop.after_passes)
        losses, skipped, _, should_exit, _, norm, *_ = result
        if not should_exit:
            self.step += 1
            loss = losses.get("lm loss", next(iter(losses.values()), None))
            sizes = get_current_global_batch_size(), self._args.seq_length
            self.loop.after_step(
                StepResult(loss, norm, skipped, *sizes, self._results.own_loss_is_bad)
            )
        return result

    def on_evaluate_and_print_results(self, call: Call) -> Any:
        with self._session.phase("evaluation"):
            return call.proceed()

    def on_save_checkpoint(self, call: Call) -> None:
        args, rejected = self._args, self._results.rejected
        if rejected and not args.save:
            return  # Megatron saves after a rejected result, even with no folder for it.
        self.step, self._flops = call.arguments["iteration"], call.arguments[FLOPS]
        passing = call.arguments.get("non_persistent_ckpt")
        if passing or args.ckpt_convert_format:
            shared = passing and args.non_persistent_ckpt_type == "global"
            folder = Path(args.non_persistent_global_ckpt_dir or args.save) if shared else None
            self.loop.save_elsewhere(functools.partial(self._writer.write, call), folder)
        else:
            self.loop.save(self._writer.save(call, prunes=not rejected))

    def on_maybe_finalize_async_save(self, call: Call) -> None:
        self.loop.poll_saves(call.proceed, bool(call.arguments.get("blocking")))

    def on_checkpoint_and_decide_exit(self, call: Call) -> bool:
        self.step, self._flops = call.arguments["iteration"], call.arguments[FLOPS]
        self._megatron_exits = bool(call.proceed())
        if not self._megatron_exits:
            self.loop.between_steps()
        return self._megatron_exits

    def build(self) -> Built:
        # The set-up derives it from --train-samples, and would then schedule by steps instead.
        self._steps_as_given = mock.patch.object(self._args, "train_iters", self._args.train_iters)
        self._built = Built(*self._setup_call.proceed())
        self._config = get_model_config(self._built.chunks[0])
        return self._built

    def load(self) -> None:
        """Megatron has done so as it built."""
        self._read_counters()
        if self.step < (self._arguments.resumes_after or 0):
            raise UserError(
                f"Megatron would go on after step {self.step}, though {self._args.save} holds "
                f"step {self._arguments.resumes_after}. Let the script load from --load."
            )

    def rebuild(self, layers: tuple[int, ...]) -> Built:
        """The objects that `pretrain` holds stay the right ones."""
        (chunks, optimizer, scheduler), self._from_memory = self._built, True
        self._arguments.drop_first_start_flags()
        release.prepare_rebuild(self._setup_call, self._arguments.splits.layout(layers))
        chunks.clear()
        vars(optimizer).clear()
        torch.cuda.empty_cache()
        with self._steps_as_given:
            chunks[:], new_optimizer, new_scheduler = self._setup_call.proceed()
        _become(optimizer, new_optimizer)
        _become(scheduler, new_scheduler)
        _become(self._config, get_model_config(chunks[0]))
        return self._built

    def train(self) -> Any:
        again, self._has_trained = self._has_trained, True
        if again:
            # Its loop starts this on entry, and counts the steps of its log line from there.
            _interval_timer().stop()
            _interval_timer().reset()
        if self._session.assignment.job.device == "cpu":
            # Unlike NCCL, Gloo would go on sending from the freed memory.
            self._train_call.arguments["config"].deallocate_pipeline_outputs = False
        try:
            with repairs.unbroken_log(again):
                return self._train_call.proceed()
        except SystemExit as ending:
            if not ending.code and self._megatron_exits:
                self.loop.finish("Megatron's own settings ended the job")
            else:
                self._results.check_exit(ending.code, self.step + 1)
            raise

    def length(self) -> Length:
        return Length(
            *map(release.setting, ("train_iters", "global_batch_size", "micro_batch_size"))
        )

    def progress(self) -> Progress:
        counters = release.capture_counters(self.step, self._flops)
        return {"counters": counters, "schedule": self._built.scheduler.state_dict()}

    def restore(self, progress: Progress) -> None:
        release.restore_counters(progress["counters"])
        self._built.scheduler.load_state_dict(progress["schedule"])
        self._read_counters()

    def save(self) -> None:
        if self._args.save:
            with contextlib.nullcontext() if self._has_trained else _timing_an_interval():
                release.save_now(self.step, self._flops, self._train_call.arguments)

    def close_logs(self) -> None:
        if writer := global_vars.get_tensorboard_writer():
            writer.flush()
        if wandb := global_vars.get_wandb_writer():
            wandb.finish()

    def _read_counters(self) -> None:
        counters = release.counters()
        self.step, self._flops = counters.iteration, getattr(counters, FLOPS)


def _interval_timer() -> Any:
    return global_vars.get_timers()("interval-time", log_level=0)


@contextlib.contextmanager
def _timing_an_interval() -> Iterator[None]:
    """A save stops this timer, which Megatron's loop would have started."""
    _interval_timer().start()
    yield
    _interval_timer().stop()


def _become(old: Any, new: Any) -> None:
    """From now on the two share their attributes, so it does not matter which of them is used."""
    old.__class__, old.__dict__ = type(new), vars(new)
