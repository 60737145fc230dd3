"""One generation of a stock Megatron job. Most methods stand in for functions of its loop."""

import contextlib
import functools
import gc
import itertools
from typing import Any

import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.training import global_vars, training

from failslow.errors import UserError
from failslow.protocol import events
from failslow.protocol.capabilities import TrainerInfo, expected_capabilities
from failslow.protocol.orders import Stop
from failslow.protocol.reports import Stopped
from failslow.protocol.snapshots import SnapshotId
from failslow.protocol.worker_messages import Ready
from failslow.topology.split import Plan
from megatron_patches.adapters.megatron_lm import (
    loader_signals,
    own_split,
    release,
    remedies,
    repairs,
    survey,
)
from megatron_patches.adapters.megatron_lm.arguments import Arguments
from megatron_patches.adapters.megatron_lm.balance import Balance
from megatron_patches.adapters.megatron_lm.layers import Layers
from megatron_patches.adapters.megatron_lm.model import Model
from megatron_patches.adapters.megatron_lm.release import FLOPS, Call
from megatron_patches.adapters.megatron_lm.results import Results
from megatron_patches.adapters.megatron_lm.saves import Saves
from megatron_patches.distributed.topology import megatron_topology
from megatron_patches.profiling.model_hooks import instrument
from megatron_patches.runtime.channel import Channel, StateError
from megatron_patches.runtime.divergence import DivergenceGuard, state_is_finite
from megatron_patches.runtime.session import Session
from megatron_patches.state.checkpoints import skip_manager_process
from megatron_patches.state.keeper import Progress, StateKeeper
from megatron_patches.state.snapshots import refusal
from megatron_patches.state.stopping import insist_on_saving, secure_state
from megatron_patches.state.unset_weights import unset_weights

_LOOP_STATE = (
    "model",
    "optimizer",
    "opt_param_scheduler",
    "checkpointing_context",
    "train_data_iterator",
    "callback_manager",
)


class _LeaveLoop(BaseException):
    """The layers move outside of Megatron's loop, which holds on to the model."""


class Run:
    """Make one once the process groups exist."""

    _model: Model
    _layers: Layers

    def __init__(self, channel: Channel, arguments: Arguments) -> None:
        self._arguments, self._args = arguments, arguments.args
        self._refusals, self._resume = arguments.refusals, channel.assignment.launch.resume
        args, self._session = self._args, Session(channel)
        self._topology = megatron_topology()
        self._balance = Balance(self._topology, self._refusals)
        self._keeper: StateKeeper | None = None
        self._from_memory = bool(self._resume.snapshot)
        self._step = 0
        self._flops = 0.0
        self._megatron_exits = False
        self._guard: DivergenceGuard | None = None
        self._results = Results(self._session)
        self._loop: dict[str, Any] = {}
        if arguments.describe():
            self._say(events.MegatronArguments(f"Megatron's arguments. {arguments.describe()}"))
        if args.save:
            self._session.catch_stop_signals()
        if not args.async_save:
            skip_manager_process()
        self._saves = (
            None if "save" in self._refusals else Saves(self._session, arguments, self._plan)
        )
        repairs.keep_start_time(channel.assignment.memory_folder)

    def setup_model_and_optimizer(self, call: Call) -> Any:
        with unset_weights() if self._from_memory else contextlib.nullcontext():
            model = self._model = Model(call, self._arguments, self._topology)
        arguments, assignment = self._arguments, self._session.assignment
        if model.state:
            self._keeper = StateKeeper(
                self._session,
                arguments.definition,
                remedies.saves_in_ckpt_dir(self._args, assignment),
                ckpt_step=arguments.identity["ckpt_step"],
                source=arguments.source,
            )
        self._follow_model()
        if self._resume.snapshot:
            self._load_snapshot(self._resume.snapshot)
        resumed = self._from_memory or self._arguments.resumes_after is not None
        if resumed and not state_is_finite(model.chunks, model.optimizer):
            raise StateError("its weights or their moments are not finite")
        counters = release.counters()
        self._step, self._flops = counters.iteration, getattr(counters, FLOPS)
        if self._step < (self._arguments.resumes_after or 0):
            raise UserError(
                f"Megatron would go on after step {self._step}, though {self._args.save} holds "
                f"step {self._arguments.resumes_after}. Let the script load from --load."
            )
        self._layers = Layers(
            self._session, arguments, model, self._keeper, self._rebuild, self._restore
        )
        self._layers.settle(self._step, self._progress)
        return model.built

    def load_checkpoint(self, call: Call) -> Any:
        if self._from_memory:
            return (0, 0)
        if self._arguments.resumes_after is not None:
            # After a NaN, Megatron saves a half-finished diagnosis too. Resuming that only fails.
            get_rerun_state_machine().validate_state_dict = lambda *_, **__: False
        return call.proceed()

    def build_train_valid_test_data_loaders(self, call: Call) -> Any:
        loader, *others = call.proceed()
        loader_signals.shield([loader, others])
        return (self._balance.adopt(loader), *others)

    def train(self, call: Call) -> Any:
        session = self._session
        self._loop = {name: call.arguments[name] for name in _LOOP_STATE if name in call.arguments}
        self._balance.begin(session.micro_batches)
        self._say(events.Remedies(remedies.describe(self._refusals)), bool(self._refusals))
        if not self._keeper and session.assignment.job.settings.snapshot_interval != 0:
            why = self._refusals.get("handover", "it has no optimizer")
            message = f"No snapshots are taken, so a crash goes back to the last checkpoint: {why}"
            self._say(events.SnapshotsOff(message))
        session.ready(self._trainer_info(), self._model.held, self._model.state_bytes)
        if session.stop and self._step < release.setting("train_iters"):
            # A save stops this timer, which the loop would have started.
            timer = global_vars.get_timers()("interval-time", log_level=0)
            timer.start()
            self._stop()
            timer.stop()
        for entries in itertools.count():
            self._layers.come_back()
            with contextlib.suppress(_LeaveLoop), repairs.unbroken_log(again=entries > 0):
                return self._enter_loop(call)
            # The loop starts it on entry, and counts the steps of its log line from there.
            timer = global_vars.get_timers()("interval-time", log_level=0)
            timer.stop()
            timer.reset()
            if self._layers.moving:
                self._layers.finish_move()
                self._tell_changes()

    def _enter_loop(self, call: Call) -> Any:
        session, model = self._session, self._model
        if session.assignment.job.device == "cpu":
            # Unlike NCCL, Gloo would go on sending from the freed memory.
            call.arguments["config"].deallocate_pipeline_outputs = False
        if model.optimizer is not None:
            instrument(session.stopwatch, session.drills, model.chunks, model.optimizer)
        try:
            return call.proceed()
        except SystemExit as ending:
            if not ending.code and self._megatron_exits:
                self._report_end("Megatron's own settings ended the job")
            else:
                self._results.check_exit(ending.code, self._step + 1)
            raise

    def train_step(self, call: Call) -> Any:
        session, arguments = self._session, call.arguments
        if self._layers.away:
            # After a save at the top of the loop, as when the batch size grows.
            self._step = arguments["iteration"]
            self._layers.catch_up(self._progress())
            raise _LeaveLoop
        self._balance.follow(session.micro_batches)
        if self._keeper:
            # The loop may have skipped steps since it last told its number.
            self._step = arguments["iteration"]
            self._keeper.before_step(self._step, self._progress)
        schedule = self._balance.schedule(arguments["forward_backward_func"])
        after_passes = self._keeper.after_passes if self._keeper else lambda: None
        step = arguments["iteration"] + 1
        result = self._results.run_step(call, schedule, after_passes)
        losses, skipped, _, should_exit, _, gradient_norm, *_ = result
        if should_exit:
            return result
        assert self._guard
        loss = losses.get("lm loss", next(iter(losses.values()), None))
        loss = None if loss is None else float(loss)
        loss = self._guard.check_step(
            step, loss, gradient_norm, skipped, self._results.own_loss_is_bad
        )
        refused_more = self._balance.judge_first_step()
        if self._keeper:
            self._keeper.after_step()
            if self._keeper.incomplete and "handover" not in self._refusals:
                survey.refuse_memory(self._arguments, self._keeper.incomplete)
                refused_more = True
        if refused_more:
            self._say(events.Remedies(remedies.describe(self._refusals)), warning=True)
            self._tell_changes()
        self._step, size = step, get_current_global_batch_size()
        tokens = size * self._args.seq_length if self._args.seq_length else None
        session.end_step(self._step, loss, size, tokens)
        return result

    def evaluate_and_print_results(self, call: Call) -> Any:
        with self._session.phase("evaluation"):
            return call.proceed()

    def save_checkpoint(self, call: Call) -> Any:
        if self._results.rejected and not self._args.save:
            return None  # Megatron saves after a rejected result, even with no folder for it.
        step, saves = call.arguments["iteration"], self._saves
        elsewhere = call.arguments.get("non_persistent_ckpt") or self._args.ckpt_convert_format
        with self._session.phase("save"):
            if self._guard:
                self._guard.check_state(step)
            if saves and saves.has(step) and not elsewhere:
                return None
            if saves and elsewhere and not saves.can_write_elsewhere(call):
                return None
            # Megatron saves an upcycled or a converted model while it still sets the first one up.
            if hasattr(self, "_layers"):
                self._step, self._flops = step, call.arguments[FLOPS]
                self._layers.go_to_own_split(step, self._progress)
            if saves and not elsewhere:
                return saves.save(call, prunes=not self._results.rejected)
            if not elsewhere:
                self._session.saved_step = step
            with self._arguments.with_own_split():
                return call.proceed()

    def maybe_finalize_async_save(self, call: Call) -> None:
        waits = call.arguments.get("blocking") and self._args.async_save
        with self._session.phase("save") if waits else contextlib.nullcontext():
            if self._saves:
                self._saves.poll(call.proceed)
            else:
                call.proceed()

    def checkpoint_and_decide_exit(self, call: Call) -> bool:
        self._step, self._flops = call.arguments["iteration"], call.arguments[FLOPS]
        if call.proceed():
            self._megatron_exits = True
            return True
        session, goes_on = self._session, self._step < release.setting("train_iters")
        if session.stop and goes_on:
            self._stop()
        elif session.save_due and self._saves:
            self._save()
        if session.move and goes_on and not session.stop and self._keeper:
            training.maybe_finalize_async_save(blocking=True)
            self._layers.begin_move(self._step, self._progress())
        if goes_on and (self._layers.moving or self._layers.away):
            raise _LeaveLoop
        return False

    def finish(self) -> None:
        """`pretrain` has returned. The script may have more to do, and exits by itself."""
        self._report_end("")

    def _load_snapshot(self, snapshot: SnapshotId) -> None:
        assignment = self._session.assignment
        if not self._keeper:
            why = self._refusals.get("handover", "it has no optimizer")
            raise refusal(assignment, snapshot, f"this job cannot load one, as {why}")
        scheduler = self._model.scheduler
        overrides = assignment.launch.inherited and scheduler.override_opt_param_scheduler
        progress = self._keeper.resume(new_schedule=overrides)
        try:
            self._restore(progress)
        except AssertionError as error:  # The scheduler's own check, as on a checkpoint.
            why = f"{error}. With --override-opt-param-scheduler the new values take effect"
            raise refusal(assignment, snapshot, why) from error

    def _rebuild(self, layers: tuple[int, ...]) -> None:
        self._from_memory = True
        self._model.rebuild(layers)
        self._follow_model()

    def _follow_model(self) -> None:
        model = self._model
        self._guard = DivergenceGuard(self._session, model.chunks, model.optimizer)
        if self._keeper:
            assert model.state, self._refusals["handover"]
            self._keeper.follow(model.state, model.split)
        if self._saves and model.state:
            self._saves.state_bytes = model.state.saved_size()

    def _progress(self) -> Progress:
        counters = release.capture_counters(self._step, self._flops)
        return {"counters": counters, "schedule": self._model.scheduler.state_dict()}

    def _restore(self, progress: Progress) -> None:
        release.restore_counters(progress["counters"])
        self._model.scheduler.load_state_dict(progress["schedule"])

    def _tell_changes(self) -> None:
        model, info = self._model, self._trainer_info()
        ready = Ready(trainer_info=info, layers=model.held, state_bytes=model.state_bytes)
        self._session.channel.send(ready)

    def _report_end(self, own_reason: str) -> None:
        problem = None
        if self._saves:
            again = functools.partial(self._saves.repeat_if_failed, self._step)
            problem = insist_on_saving(self._session, again, self._step)
        # At exit, Triton would report what the preloading process froze as pages of leaks.
        gc.unfreeze()
        saves, finished = self._saves, self._step >= (release.setting("train_iters") or 0)
        self._session.report_stopped(
            Stopped(
                step=self._step,
                state="disk" if saves and saves.saved_step == self._step else "nothing",
                finished=finished or not own_reason,
                problem=problem or "",
                own_reason=own_reason,
            )
        )

    def _stop(self) -> None:
        """Returns only if the state has not been put away."""
        session, saves = self._session, self._saves
        training.maybe_finalize_async_save(blocking=True)
        if self._guard:
            self._guard.check_state(self._step)
        if session.stop == Stop.SAVE and not (saves and self._step):
            if self._args.save and self._step:
                self._save()
            stopped: Stopped | None = Stopped(step=self._step)
        else:
            progress = self._progress()
            stopped = secure_state(session, self._keeper, progress, self._save, self._step, False)
        if not stopped:
            return
        if writer := global_vars.get_tensorboard_writer():
            writer.flush()
        if wandb := global_vars.get_wandb_writer():
            wandb.finish()
        session.leave(stopped)

    def _save(self) -> str | None:
        if self._args.save:
            release.save_now(self._step, self._flops, self._loop)
            training.maybe_finalize_async_save(blocking=True)
        return self._saves.problem if self._saves else self._refusals["save"]

    def _plan(self) -> Plan:
        return Plan(self._model.split, self._balance.shares)

    def _trainer_info(self) -> TrainerInfo:
        return TrainerInfo(
            topology=self._topology,
            plan=Plan(self._layers.split, self._balance.shares),
            step=self._step,
            total_steps=release.setting("train_iters"),
            global_batch_size=release.setting("global_batch_size"),
            micro_batch_size=release.setting("micro_batch_size"),
            capabilities=expected_capabilities(self._session.assignment.job).refined(
                self._refusals,
                resumes=self._saves is not None,
                moves_live=bool(self._keeper) and remedies.moves_live(self._args, self._refusals),
                tied_checkpoints=own_split.ties(self._args),
            ),
            expert_layers=self._model.expert_layers,
            shift_limits=self._balance.limits,
            skips_from=release.SKIPS_FROM,
        )

    def _say(self, event: events.Event, warning: bool = False) -> None:
        if dist.get_rank() == 0:
            print(f"failslow: {event.message}", flush=True)
            self._session.notice(event, warning)
