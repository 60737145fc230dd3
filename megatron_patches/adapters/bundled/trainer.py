"""The bundled trainer, as the loop's trainer."""

import datetime
import math
import os
import random
import time
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from failslow.config.settings import TrainerSettings
from failslow.protocol import events
from failslow.storage.checkpoints import CheckpointStore
from failslow.storage.files import patiently
from failslow.system.background import Background
from failslow.topology.split import even_split
from megatron_patches.adapters.bundled import checkpoint, data
from megatron_patches.adapters.bundled.model import build_model, build_optimizer, build_schedule
from megatron_patches.adapters.bundled.passes import mean_loss, run_batch
from megatron_patches.profiling import gloo_probe
from megatron_patches.runtime.channel import Channel, get_channel
from megatron_patches.runtime.session import Session
from megatron_patches.state.keeper import Progress
from megatron_patches.training.divergence import is_finite
from megatron_patches.training.features import Features
from megatron_patches.training.loop import Loop
from megatron_patches.training.saves import Save
from megatron_patches.training.splits import Splits
from megatron_patches.training.trainer import Built, Length, Setup, StepResult

# The supervisor finds hangs from outside, with deadlines that fit the run.
_COLLECTIVE_TIMEOUT_MINUTES = 24 * 60
_FOLDER_SECONDS = 10


def train() -> NoReturn:
    loop = BundledTrainer(get_channel()).loop
    loop.start()
    loop.run()
    loop.finish(saves_now=True)
    # Tearing down the interpreter would only keep the nodes.
    os._exit(0)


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


class BundledTrainer:
    _built: Built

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
        self.step = self._consumed_samples = self._skipped_steps = 0
        layers, resume = self._launch.plan.layers, self._launch.resume
        setup = Setup(
            Features(saves_step_0=True),
            Splits(self._settings.layers, own=layers, wanted=layers),
            _definition(self._settings),
            self._settings.model_identity(),
            resume.step if resume.source == "disk" else None,
        )
        self.loop = Loop(self._session, self, setup)

    def build(self) -> Built:
        return self.rebuild(self._launch.plan.layers)

    def load(self) -> None:
        if self._launch.resume.source == "disk":
            step = self._launch.resume.step
            manifest = patiently(lambda: self._store.read_manifest(step))
            # Random state belongs to a rank, so another layout starts from the seed.
            with_rng = bool(manifest and manifest.layout == self._topology)
            self.restore(checkpoint.load(self._built, self._store.path(step), with_rng))

    def rebuild(self, layers: tuple[int, ...]) -> Built:
        self._model = build_model(self._settings, self._topology, layers, self._on_gpu)
        self._optimizer = build_optimizer(self._settings, self._model)
        schedule = build_schedule(self._settings, self._optimizer)
        self._built = Built([self._model], self._optimizer, schedule)
        return self._built

    def train(self) -> None:
        settings = self._settings
        while self.step < settings.iter:
            self._train_step()
            if self._valid_set and self.step % settings.eval_interval == 0:
                with self._session.phase("evaluation"):
                    self._validate()
            at_interval = settings.save_interval and self.step % settings.save_interval == 0
            if at_interval and self._launch.shared_checkpoints:
                self.save()
            self.loop.between_steps()

    def length(self) -> Length:
        settings = self._settings
        return Length(settings.iter, settings.global_batch_size, settings.micro_batch_size)

    def progress(self) -> Progress:
        return {
            "step": self.step,
            "consumed_samples": self._consumed_samples,
            "skipped_steps": self._skipped_steps,
            "schedule": self._built.scheduler.state_dict(),
        }

    def restore(self, progress: Progress) -> None:
        self.step, self._consumed_samples = progress["step"], progress["consumed_samples"]
        self._skipped_steps = progress["skipped_steps"]
        self._built.scheduler.load_state_dict(progress["schedule"])

    def save(self) -> None:
        self.loop.save(Save(self._write))

    def close_logs(self) -> None:
        """Its one log is its output."""

    def _write(self, folder: Path | None) -> None:
        path = CheckpointStore(folder or self._store.folder).path(self.step)
        checkpoint.write(self._built, self.progress(), path)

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

    def _train_step(self) -> None:
        settings, began = self._settings, time.monotonic()
        self.loop.before_step()
        self._model.zero_grad_buffer()
        self._optimizer.zero_grad()
        shares = self._session.micro_batches
        totals = run_batch(settings, self._model, self._train_set, self._consumed_samples, shares)
        self.loop.after_passes()
        updated, gradient_norm, _ = self._optimizer.step()
        if updated:
            self._built.scheduler.step(settings.global_batch_size)
        self._skipped_steps += not updated
        self.step += 1
        self._consumed_samples += settings.global_batch_size
        loss = mean_loss(totals)
        if loss is not None and dist.get_rank() == self._topology.world_size - 1:
            self._log_step(loss, gradient_norm, time.monotonic() - began)

        def is_bad() -> bool:
            return not all(map(is_finite, totals))

        sizes = settings.global_batch_size, settings.seq_length
        self.loop.after_step(StepResult(loss, gradient_norm, not updated, *sizes, is_bad))

    def _validate(self) -> None:
        settings = self._settings
        size = settings.global_batch_size
        shares = even_split(size // settings.micro_batch_size, self._topology.dp)
        first = (self.step // settings.eval_interval - 1) * settings.eval_iters * size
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
                f" validation loss at iteration {self.step} | lm loss value: {loss:.6E} |"
                f" lm loss PPL: {math.exp(min(20, loss)):.6E} |",
                flush=True,
            )
            message = f"Validation loss at step {self.step}: {loss:.4f}"
            self._session.notice(events.Validation(message, step=self.step, loss=loss))

    def _log_step(self, loss: float, gradient_norm: float | None, seconds: float) -> None:
        now = datetime.datetime.now().isoformat(" ", "microseconds")
        print(
            f" [{now}] iteration {self.step:8d}/{self._settings.iter:8d} |"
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
