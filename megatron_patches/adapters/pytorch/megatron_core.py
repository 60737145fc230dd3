"""Hooks for a trainer that has a loop of its own over megatron-core's schedules."""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from failslow.protocol.actions import REFUSABLE
from failslow.protocol.capabilities import TrainerInfo, expected_capabilities
from failslow.protocol.worker_messages import Ready
from failslow.topology.layout import Topology
from failslow.topology.split import Plan
from megatron_patches.adapters.pytorch.recorder import Recorder
from megatron_patches.patching.functions import surround
from megatron_patches.patching.import_hook import after_import

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_OPTIMIZERS = "megatron.core.optimizer.optimizer"
OWN_LOOP = "the script has a training loop of its own"


def attach(recorder: Recorder) -> None:
    hooks = _Hooks(recorder)
    after_import(_SCHEDULES, hooks.patch_schedules)
    after_import(_OPTIMIZERS, hooks.patch_optimizers)


def topology() -> Topology | None:
    """That of megatron-core's process groups, if there are any and their ranks are in its order."""
    state = sys.modules.get("megatron.core.parallel_state")
    if not state or not state.model_parallel_is_initialized():
        return None
    groups = state.get_tensor_model_parallel_group(), state.get_pipeline_model_parallel_group()
    tensor_ranks, stages = map(dist.get_process_group_ranks, groups)
    from megatron_patches.distributed.topology import megatron_topology

    found = megatron_topology()
    in_order = list(map(found.stage_of, stages)) == list(range(found.pp))
    return found if in_order and tensor_ranks[-1] - tensor_ranks[0] == found.tp - 1 else None


def split_of(chunks: Sequence[Any], stages: int) -> tuple[int, ...]:
    """Every chunk's number of layers, from the model's settings: asking would take a collective."""
    from megatron.core.transformer.transformer_block import get_num_layers_to_build as count

    from megatron_patches.distributed.topology import blocks

    own = list(blocks(chunks))
    if len(own) != len(chunks) or "pp_rank" not in inspect.signature(count).parameters:
        return ()
    config = own[0].config
    parts = range(len(chunks)) if config.virtual_pipeline_model_parallel_size else [None]
    # Given a layout, Megatron's function answers for this rank, whichever it is asked about.
    layout = getattr(config, "pipeline_model_parallel_layout", None)
    ask = layout.get_num_layers_to_build if layout else functools.partial(count, config)
    split = tuple(ask(vp_stage=part, pp_rank=stage) for part in parts for stage in range(stages))
    return split if all(split) and sum(split) == config.num_layers else ()


class _Hooks:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._timer: Any = None
        self._timer_is_for: tuple[int, ...] = ()
        self._described = False
        self._optimizer_depth = 0

    def patch_schedules(self) -> None:
        schedules, recorder = sys.modules[_SCHEDULES], self._recorder
        guard = recorder.guarded
        # With deallocate_pipeline_outputs it calls the engine, and not torch.autograd.backward.
        surround(
            schedules,
            "custom_backward",
            lambda args, kwargs: recorder.backward_begins(args[0] if args else kwargs["output"]),
            lambda *_: recorder.backward_ends(),
        )
        surround(schedules, "forward_step", guard(self._forward_begins), guard(self._forward_ends))
        for name in [name for name in vars(schedules) if name.startswith("forward_backward_")]:
            surround(schedules, name, guard(self._schedule_begins), None)

    def patch_optimizers(self) -> None:
        """Megatron's optimizers step several of PyTorch's, or none after an overflow."""
        guard = self._recorder.guarded
        base = sys.modules[_OPTIMIZERS].MegatronOptimizer

        def patch(kind: Any) -> None:
            if "step" in vars(kind):
                surround(kind, "step", guard(self._update_begins), guard(self._update_ends))
            for subclass in kind.__subclasses__():
                patch(subclass)

        def patch_new(kind: Any, /, **options: Any) -> None:
            super(base, kind).__init_subclass__(**options)
            patch(kind)

        for kind in base.__subclasses__():
            patch(kind)
        base.__init_subclass__ = classmethod(patch_new)

    def _schedule_begins(self, _: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from megatron_patches.distributed.topology import layers_held
        from megatron_patches.profiling.model_hooks import ForwardTimer

        recorder, model = self._recorder, kwargs["model"]
        chunks = model if isinstance(model, list) else [model]
        training = not kwargs.get("forward_only")
        weight = next((weight for chunk in chunks for weight in chunk.parameters()), None)
        if training and weight is not None:
            recorder.expect_update(weight)
        recorder.pass_is_for(training)
        wanted = tuple(map(id, (recorder.stopwatch, *chunks)))
        if recorder.stopwatch and wanted != self._timer_is_for:
            self._timer, self._timer_is_for = ForwardTimer(recorder.stopwatch, None, chunks), wanted
        if training and recorder.automatic and not self._described:
            self._described = True
            recorder.promise_steps()
            if found := topology():
                refusals = dict.fromkeys(REFUSABLE, OWN_LOOP)
                expected = expected_capabilities(recorder.channel.assignment.job)
                trainer_info = TrainerInfo(
                    topology=found,
                    plan=Plan(split_of(chunks, found.pp)),
                    capabilities=expected.refined(refusals, False),
                )
                recorder.channel.send(Ready(trainer_info=trainer_info, layers=layers_held(chunks)))

    def _forward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recorder = self._recorder
        recorder.in_schedule = True
        if self._timer and recorder.stopwatch and recorder.stopwatch.timing:
            self._timer.begin(args, kwargs)

    def _forward_ends(self, *_: Any) -> None:
        self._recorder.in_schedule = False
        if self._timer:
            self._timer.end()

    def _update_begins(self, args: tuple[Any, ...], _: dict[str, Any]) -> None:
        self._optimizer_depth += 1
        self._recorder.optimizer_begins(args[0])

    def _update_ends(self, args: tuple[Any, ...], _: dict[str, Any]) -> None:
        # A subclass's step may call its parent's.
        self._optimizer_depth -= 1
        if not self._optimizer_depth:
            self._recorder.optimizer_ends(args[0])
