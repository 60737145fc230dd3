"""Change Megatron's arguments as supervision needs. No change alters what the model learns."""

import re
import shlex
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

from failslow.config.job import Job
from failslow.config.script import argument
from failslow.errors import UserError
from failslow.protocol.snapshots import Source
from failslow.protocol.worker_messages import Assignment
from failslow.storage.checkpoints import TRACKER, CheckpointStore
from failslow.storage.files import patiently
from megatron_patches.adapters.megatron_lm import definition, own_split, remedies
from megatron_patches.distributed.pipeline_layout import pipeline_layout

# Megatron wants an interval with --save, and this one never comes.
_NEVER = 10**9
_ON_CPU = (
    ("distributed_backend", "gloo", "--distributed-backend gloo"),
    ("transformer_impl", "local", "--transformer-impl local"),
    ("use_cpu_initialization", True, "--use-cpu-initialization"),
    ("no_persist_layer_norm", True, "--no-persist-layer-norm"),
    ("masked_softmax_fusion", False, "--no-masked-softmax-fusion"),
    ("bias_gelu_fusion", False, "--no-bias-gelu-fusion"),
    ("bias_swiglu_fusion", False, "--no-bias-swiglu-fusion"),
    ("bias_dropout_fusion", False, "--no-bias-dropout-fusion"),
    ("apply_rope_fusion", False, "--no-rope-fusion"),
    ("gradient_accumulation_fusion", False, "--no-gradient-accumulation-fusion"),
)
# With no GPU these would fail at once, or in the middle of the run.
_GPU_ONLY = (
    ("moe_grouped_gemm", "--moe-grouped-gemm"),
    ("fp8", "--fp8-format"),
    ("fp8_param_gather", "--fp8-param-gather"),
)
# These say how a run begins. On a restart they would throw away its progress.
_FIRST_START_ONLY = (
    "finetune",
    "no_load_optim",
    "no_load_rng",
    "ckpt_step",
    "override_ckpt_iteration",
    "load_main_params_from_ckpt",
    "moe_use_upcycling",
)


def fits(counts: Sequence[int], parts: int, total: int | None) -> bool:
    """A saved plan may date from other arguments."""
    return len(counts) == parts and sum(counts) == total and min(counts) > 0


def flags_without_hooks(job: Job, given: Sequence[str]) -> list[str]:
    """What --tp, --pp and --ckpt-dir ask for, in flags that every release of Megatron has."""
    wanted: dict[str, object] = {
        f"--{kind}-model-parallel-size": size
        for kind, size in (("tensor", job.topology.tp), ("pipeline", job.topology.pp))
        if size > 1
    }
    if job.settings.ckpt_dir and argument(given, "--save") is None:
        wanted |= {"--save": job.ckpt_dir, "--load": job.ckpt_dir, "--save-interval": _NEVER}
    missing = [flag for flag in wanted if job.kind == "megatron" and argument(given, flag) is None]
    return [word for flag in missing for word in (flag, str(wanted[flag]))]


class Arguments:
    def __init__(self, args: Namespace, assignment: Assignment) -> None:
        self.args, self._assignment = args, assignment
        self._job, self._launch = assignment.job, assignment.launch
        self.added: list[str] = []
        self.dropped: list[str] = []
        self.need_a_gpu: list[str] = []
        self.refusals = remedies.Refusals()
        self.layers: tuple[int, ...] = ()
        """The split that Megatron was told to build, if not its own."""
        self.own_layers: tuple[int, ...] = ()
        """The script's own split. Empty with one stage."""
        self._own_flags: dict[str, Any] = {}
        """The arguments that give it."""
        self.wanted_layers: tuple[int, ...] = ()
        """The split to train at, which may differ from that at which the checkpoint loads."""
        self._other_parts: list[list[str]] = []
        self.definition: dict[str, Any] = {}
        self.source = Source()
        self.resumes_after: int | None = None
        """The step of the checkpoint of ours that Megatron was told to load."""
        self.identity = {"ckpt_step": args.ckpt_step or None}
        """Kept in manifests, to tell a new --ckpt-step from one that has been obeyed."""

    def before_validation(self, defaults: Mapping[str, Any]) -> None:
        """`defaults` are the script's, for arguments that are None."""
        args, job = self.args, self._job
        if job.device == "cpu":
            self._adapt_to_cpu()
        if job.kind == "megatron":
            for kind, size in (("tensor", job.topology.tp), ("pipeline", job.topology.pp)):
                name = f"{kind}_model_parallel_size"
                if getattr(args, name) not in (1, size):
                    raise UserError(
                        f"Megatron's {name} is {getattr(args, name)}, but the job was started "
                        f"with {size}. Give failslow-run the same size with --{kind[0]}p."
                    )
                self._set(name, size)
            if job.settings.ckpt_dir and not (args.save or defaults.get("save")):
                self._set("save", str(job.ckpt_dir))
                self._set("save_interval", args.save_interval or _NEVER)
        for name in ("save", "load"):
            setattr(args, name, getattr(args, name) or defaults.get(name))
        # A restart from memory must not wait for a disk.
        reads_disk = self._launch.inherited or not self._launch.resume.snapshot
        self.source = definition.source(args, reads_disk)
        if self._launch.resume.snapshot:
            # The disk is not needed, and may not be there.
            for name in _FIRST_START_ONLY:
                self._drop(name)
            args.load = args.load or args.save
        elif args.save:
            self._choose_checkpoint()

    def after_validation(self) -> None:
        args, stages = self.args, self.args.pipeline_model_parallel_size
        self.refusals = remedies.from_arguments(args, self._assignment)
        self.definition = definition.define(args)
        chunks = stages * (args.virtual_pipeline_model_parallel_size or 1)
        from_memory = bool(self._launch.resume.snapshot)
        tied_to = () if from_memory else own_split.of_checkpoint(args, chunks)
        if stages == 1:
            return
        self._other_parts = own_split.other_parts(args, chunks)
        self.own_layers = self.wanted_layers = own = own_split.layers(args, chunks)
        names = (*own_split.FLAGS, "pipeline_model_parallel_layout")
        self._own_flags = {name: getattr(args, name) for name in names}
        planned = self._launch.plan.layers
        # A saved plan may date from other arguments. Only a script's own split has empty chunks.
        fitting = (len(planned), sum(planned)) == (chunks, args.num_layers)
        if fitting and "repartition" not in self.refusals:
            self.wanted_layers = planned if all(planned) or not all(own) else own
        loads_at_own = own_split.ties(args) and not from_memory
        first = tied_to or (own if loads_at_own else self.wanted_layers)
        if first != own:
            stuck = "handover" in self.refusals or getattr(args, "nccl_ub", False)
            if tied_to and stuck and not args.skip_train:
                raise self.cannot_leave(first, "it cannot move its layers in memory")
            self.layers = first
            self._set("pipeline_model_parallel_layout", self.layout(first))
            for name in own_split.FLAGS:
                self._drop(name)

    def with_own_split(self) -> AbstractContextManager[object]:
        """Save in this. A checkpoint holds the arguments, and they are to be the user's."""
        flags = self._own_flags
        return mock.patch.multiple(self.args, **flags) if flags else nullcontext()

    def cannot_leave(self, layers: Sequence[int], why: str) -> UserError:
        """For a checkpoint that is tied to a split other than the script's own."""
        return UserError(
            f"The checkpoint loads only with the layers {list(layers)}, and this job cannot go "
            f"from there to its own: {why}. Give the script --pipeline-model-parallel-layout "
            f"{shlex.quote(self.layout(layers))} in place of its own split."
        )

    def layout(self, layers: Sequence[int]) -> str:
        """All but the transformer layers stays where the script put it."""
        return pipeline_layout(layers, self._other_parts)

    def before_rebuild(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        for name in _FIRST_START_ONLY:
            self._drop(name)

    def describe(self) -> str:
        changes = (
            ("Added", self.added),
            ("Ignored without a GPU", self.need_a_gpu),
            ("Ignored on this restart", self.dropped),
        )
        return "; ".join(f"{verb}: {' '.join(flags)}" for verb, flags in changes if flags)

    def _adapt_to_cpu(self) -> None:
        args = self.args
        for name, value, flag in _ON_CPU:
            if hasattr(args, name):
                self._set(name, value, flag)
        # PyTorch's profiler works on a CPU, and the default one is CUDA's.
        profiler = (
            () if getattr(args, "use_pytorch_profiler", False) else (("profile", "--profile"),)
        )
        for name, flag in (*_GPU_ONLY, *profiler):
            if self._switch_off(name):
                self.need_a_gpu.append(flag)

    def _choose_checkpoint(self) -> None:
        args, resume = self.args, self._launch.resume
        store = CheckpointStore(Path(args.save))
        if self._job.kind == "megatron" and remedies.saves_in_ckpt_dir(args, self._assignment):
            from_disk = resume.source == "disk"
            manifest = patiently(lambda: store.read_manifest(resume.step)) if from_disk else None
            asked = self.identity["ckpt_step"]
            ours = bool(manifest and asked in (None, manifest.model.get("ckpt_step")))
            self.resumes_after = resume.step if ours else None
            restarting = ours
        else:
            restarting = self._launch.generation > 1 and _tracks_a_step(store)
        if restarting:
            self._set("load", args.save)
            for name in _FIRST_START_ONLY:
                self._drop(name)
        elif not args.load and (_tracks_a_step(store) or args.non_persistent_save_interval):
            # Megatron would start from step 0 and write over the checkpoints there.
            self._set("load", args.save)

    def _set(self, name: str, value: Any, flag: str = "") -> None:
        if getattr(self.args, name) != value:
            setattr(self.args, name, value)
            words = [_flag(name)] if value is True else [_flag(name), str(value)]
            self.added.append(flag or shlex.join(words))

    def _drop(self, name: str) -> None:
        if self._switch_off(name):
            self.dropped.append(_flag(name))

    def _switch_off(self, name: str) -> bool:
        """Whether it was on."""
        if value := getattr(self.args, name, None):
            setattr(self.args, name, False if value is True else None)
        return bool(value)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _tracks_a_step(store: CheckpointStore) -> bool:
    try:
        return bool(re.fullmatch(rb"\s*\d+\s*", patiently((store.folder / TRACKER).read_bytes)))
    except (FileNotFoundError, NotADirectoryError):
        return False
