"""One generation of the bundled trainer."""

import contextlib
import datetime
import math
import os
import random
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from failslow.config.settings import TrainerSettings
from failslow.protocol import events
from failslow.protocol.capabilities import TrainerInfo, expected_capabilities
from failslow.protocol.worker_messages import Ready
from failslow.storage.checkpoints import CheckpointStore
from failslow.system.background import Background
from failslow.topology.split import even_split
from megatron_patches.adapters.bundled import data
from megatron_patches.adapters.bundled.model import build_model, build_optimizer, build_schedule
from megatron_patches.adapters.bundled.passes import mean_loss, run_batch
from megatron_patches.adapters.bundled.saves import Saves
from megatron_patches.distributed.topology import layers_held
from megatron_patches.profiling import gloo_probe
from megatron_patches.profiling.model_hooks import instrument
from megatron_patches.runtime.channel import Channel, StateError, get_channel
from megatron_patches.runtime.divergence import DivergenceGuard, is_finite, state_is_finite
from megatron_patches.runtime.session import Session
from megatron_patches.state.keeper import Progress, StateKeeper
from megatron_patches.state.stopping import secure_state
from megatron_patches.state.training_state import TrainingState
from megatron_patches.state.unset_weights import unset_weights

# The supervisor finds hangs from outside, with deadlines that fit the run.
_COLLECTIVE_TIMEOUT_MINUTES = 24 * 60
_FOLDER_SECONDS = 10


def train() -> NoReturn:
    Run(get_channel()).run()


def _is_readable(cache: Path) -> bool:
    def read() -> bool:
        return any(file.read_bytes() for file in cache.glob("*description.txt"))

    reading = Background("data-cache").submit(read, _FOLDER_SECONDS)
    return reading.done() and not reading.exception() and reading.result()


def _definition(settings: TrainerSettings) -> dict[str, object]:
    """The tokenizer's files count only by their names, as mounts differ between nodes."""
    files = (settings.tokenizer_model, settings.vocab_file, settings.merge_file)
    tokenizer = " ".join(file.name for file in files if file) or "none"
    return settings.model_identity() | {"seed": settings.seed, "the tokenizer": tokenizer}


class Run:
    def __init__(self, channel: Channel) -> None:
        job, self._launch = channel.assignment.job, channel.assignment.launch
        assert job.trainer
        self._settings, self._topology = job.trainer, self._launch.topology
        self._store = CheckpointStore(job.ckpt_dir)
        on_gpu = self._on_gpu = job.device == "cuda"
        cache = self._store.private / "data-cache"
        shared = self._launch.shared_checkpoints
        # State in memory must be able to train on without the checkpoint folder.
        in_memory = bool(self._launch.resume.snapshot)
        if own_cache := bool(in_memory and self._settings.data_path and not _is_readable(cache)):
            cache = channel.assignment.memory_folder / cache.name
        if (own_cache or not shared) and channel.assignment.place_on_node(channel.rank) == 0:
            # Once there is a process group, only rank 0 would build the index.
            data.build_datasets(self._settings, cache)
        if job.settings.probe and not on_gpu:
            gloo_probe.install()
        self._join_ranks(on_gpu)
        self._session = Session(channel, self._settings.save_minutes * 60 if shared else None)
        self._session.catch_stop_signals()

        self._train_set, self._valid_set = data.build_datasets(self._settings, cache)
        self._saves = Saves(self._session)
        self._keeper = StateKeeper(self._session, _definition(self._settings), storable=True)
        self._build(self._launch.plan.layers, initialise=not in_memory)
        self._step = self._consumed_samples = self._skipped_steps = 0
        self._resume()

    def run(self) -> NoReturn:
        settings, session = self._settings, self._session
        session.ready(self._trainer_info(), layers_held([self._model]), self._state_bytes)
        while True:
            finished = self._step >= settings.iter
            if finished or session.stop:
                self._guard.check_state(self._step)
                keeper, progress = self._keeper, self._progress()
                if stopped := secure_state(
                    session, keeper, progress, self._save, self._step, finished
                ):
                    session.leave(stopped)
            elif session.move and self._keeper.begin_move(self._step, self._progress()):
                self._move()
            if not finished:
                self._advance()

    def _build(self, layers: tuple[int, ...], initialise: bool = False) -> None:
        session, settings, self._layers = self._session, self._settings, layers
        with contextlib.nullcontext() if initialise else unset_weights():
            model = build_model(settings, self._topology, layers, self._on_gpu)
        self._model, self._optimizer = model, build_optimizer(settings, model)
        self._schedule = build_schedule(settings, self._optimizer)
        state = TrainingState([model], self._optimizer)
        # As if after no steps, so that the optimizer's state is whole from the start.
        self._state_bytes = state.size()
        state.restore_scalars(state.scalars())
        self._saves.follow(model, self._optimizer, layers, state.saved_size())
        self._guard = DivergenceGuard(session, [model], self._optimizer)
        instrument(session.stopwatch, session.drills, [model], self._optimizer)
        self._keeper.follow(state, layers)

    def _move(self) -> None:
        self._restore(self._keeper.finish_move(self._build, self._layers))
        held, info = layers_held([self._model]), self._trainer_info()
        self._session.channel.send(
            Ready(trainer_info=info, layers=held, state_bytes=self._state_bytes)
        )

    def _trainer_info(self) -> TrainerInfo:
        return TrainerInfo(
            topology=self._topology,
            plan=replace(self._launch.plan, layers=self._layers),
            step=self._step,
            total_steps=self._settings.iter,
            global_batch_size=self._settings.global_batch_size,
            micro_batch_size=self._settings.micro_batch_size,
            capabilities=expected_capabilities(self._session.assignment.job),
        )

    def _advance(self) -> None:
        settings, session = self._settings, self._session
        self._train_step()
        if self._valid_set and self._step % settings.eval_interval == 0:
            with session.phase("evaluation"):
                self._validate()
        at_interval = settings.save_interval and self._step % settings.save_interval == 0
        if (at_interval or session.save_due) and self._launch.shared_checkpoints:
            self._save()

    def _join_ranks(self, on_gpu: bool) -> None:
        if on_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        timeout = datetime.timedelta(minutes=_COLLECTIVE_TIMEOUT_MINUTES)
        dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timeout)
        parallel_state.initialize_model_parallel(
            self._topology.tp,
            self._topology.pp,
            distributed_timeout_minutes=_COLLECTIVE_TIMEOUT_MINUTES,
            create_gloo_process_groups=False,
        )
        # As in Megatron, stages differ so that their layers do not start out equal.
        seed = self._settings.seed + 100 * parallel_state.get_pipeline_model_parallel_rank()
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def _progress(self) -> Progress:
        return {
            "step": self._step,
            "consumed_samples": self._consumed_samples,
            "skipped_steps": self._skipped_steps,
            "schedule": self._schedule.state_dict(),
        }

    def _resume(self) -> None:
        resume = self._launch.resume
        if resume.source != "nothing":
            self._restore(
                self._keeper.resume(new_schedule=True)
                if resume.snapshot
                else self._saves.load(resume.step)
            )
            if not state_is_finite([self._model], self._optimizer):
                raise StateError("its weights or their moments are not finite")

    def _restore(self, progress: Progress) -> None:
        self._step, self._consumed_samples = progress["step"], progress["consumed_samples"]
        self._skipped_steps = progress["skipped_steps"]
        self._schedule.load_state_dict(progress["schedule"])

    def _save(self) -> str | None:
        self._guard.check_state(self._step)
        return self._saves.save(self._step, self._progress())

    def _train_step(self) -> None:
        settings, began = self._settings, time.monotonic()
        self._keeper.before_step(self._step, self._progress)
        self._model.zero_grad_buffer()
        self._optimizer.zero_grad()
        shares = self._session.micro_batches
        totals = run_batch(settings, self._model, self._train_set, self._consumed_samples, shares)
        self._keeper.after_passes()
        updated, gradient_norm, _ = self._optimizer.step()
        if updated:
            self._schedule.step(settings.global_batch_size)
        self._skipped_steps += not updated
        self._step += 1
        self._consumed_samples += settings.global_batch_size
        loss = mean_loss(totals)
        if loss is not None and dist.get_rank() == self._topology.world_size - 1:
            self._log_step(loss, gradient_norm, time.monotonic() - began)
        loss = self._guard.check_step(
            self._step, loss, gradient_norm, not updated, lambda: not all(map(is_finite, totals))
        )
        tokens = settings.global_batch_size * settings.seq_length
        self._keeper.after_step()
        self._session.end_step(self._step, loss, settings.global_batch_size, tokens)

    def _validate(self) -> None:
        settings = self._settings
        size = settings.global_batch_size
        shares = even_split(size // settings.micro_batch_size, self._topology.dp)
        first = (self._step // settings.eval_interval - 1) * settings.eval_iters * size
        totals = []
        self._model.eval()
        with torch.no_grad():
            for batch in range(settings.eval_iters):
                totals += run_batch(
                    settings, self._model, self._valid_set, first + batch * size, shares
                )
        self._model.train()
        loss = mean_loss(totals)
        if loss is not None and dist.get_rank() == self._topology.world_size - 1:
            print(
                f" validation loss at iteration {self._step} | lm loss value: {loss:.6E} |"
                f" lm loss PPL: {math.exp(min(20, loss)):.6E} |",
                flush=True,
            )
            message = f"Validation loss at step {self._step}: {loss:.4f}"
            self._session.notice(events.Validation(message, step=self._step, loss=loss))

    def _log_step(self, loss: float, gradient_norm: float | None, seconds: float) -> None:
        now = datetime.datetime.now().isoformat(" ", "microseconds")
        print(
            f" [{now}] iteration {self._step:8d}/{self._settings.iter:8d} |"
            f" consumed samples: {self._consumed_samples:12d} |"
            f" elapsed time per iteration (ms): {seconds * 1000:.1f} |"
            f" learning rate: {self._optimizer.param_groups[0]['lr']:.6E} |"
            f" global batch size: {self._settings.global_batch_size:5d} |"
            f" lm loss: {loss:.6E} |"
            f" loss scale: {self._optimizer.get_loss_scale().item():.1f} |"
            f" grad norm: {float(gradient_norm or 0):.3f} |"
            f" number of skipped iterations: {self._skipped_steps:3d} |",
            flush=True,
        )
