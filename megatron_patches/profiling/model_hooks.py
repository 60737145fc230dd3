"""Attach a stopwatch and a pacer to a megatron-core model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.transformer_block import TransformerBlock

from failslow.measure.step import PART_COLUMNS, PartColumn
from megatron_patches.distributed.topology import blocks, is_hybrid_block, kinds_in
from megatron_patches.patching.functions import require
from megatron_patches.profiling.drills import DrillPacer
from megatron_patches.profiling.stopwatch import Span, Stopwatch


def instrument(
    stopwatch: Stopwatch, pacer: DrillPacer, chunks: Sequence[torch.nn.Module], optimizer: Any
) -> None:
    """Call again with a rebuilt model and optimizer, which take the place of the old ones."""
    _schedule().timer = ForwardTimer(stopwatch, pacer, chunks)
    if not hasattr(optimizer.step, "timed_span"):
        optimizer.step = _timed("optimizer_ms", optimizer.step)


class _TimedSchedule:
    """Megatron's schedules, wrapped once for the life of the process."""

    timer: "ForwardTimer"

    def __init__(self) -> None:
        forward_step = require(schedules, "forward_step", "forward_step_func", "model")
        backward_step = require(schedules, "backward_step", "output_tensor")

        @functools.wraps(forward_step)
        def timed_forward_step(*args: Any, **kwargs: Any) -> Any:
            timer = self.timer
            if not timer.wanted:
                return forward_step(*args, **kwargs)
            timer.begin(args, kwargs)
            try:
                return forward_step(*args, **kwargs)
            finally:
                timer.end()

        schedules.forward_step = timed_forward_step
        schedules.backward_step = _timed("backward_ms", backward_step)


_schedule = functools.cache(_TimedSchedule)


def _timed(span: Span, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        timer = _schedule().timer
        if not timer.wanted:
            return function(*args, **kwargs)
        timer.stopwatch.start(span)
        result = function(*args, **kwargs)
        # Behind a frozen embedding, no gradient marks the end of the layers.
        timer.leave_layer()
        timer.stopwatch.stop("layer_ms")
        timer.stopwatch.stop(span)
        return result

    vars(timed)["timed_span"] = span
    return timed


class ForwardTimer:
    """Times the schedule's `forward_step`, and the layers' part of both passes.

    The model has hooks only during a timed call: other steps pay nothing, and it still pickles.
    """

    def __init__(
        self, stopwatch: Stopwatch, pacer: DrillPacer | None, chunks: Sequence[torch.nn.Module]
    ) -> None:
        self.stopwatch, self._pacer = stopwatch, pacer
        self._blocks: WeakKeyDictionary[torch.nn.Module, list[TransformerBlock]]
        self._blocks = WeakKeyDictionary({chunk: list(blocks([chunk])) for chunk in chunks})
        self._counts_tokens = id(next(blocks(chunks), None))
        self._hooks: list[Any] = []
        self._part_hooks: list[Any] = []
        self._fetching = False
        # The hybrid layer that is running, and the paces that it takes in a drill.
        self._in_layer: tuple[PartColumn, int] | None = None

    @property
    def wanted(self) -> bool:
        return self.stopwatch.timing or bool(self._pacer and self._pacer.stretching)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Takes the arguments of `forward_step`, which fetches a batch and then calls the model."""
        chunk = args[2] if len(args) > 2 else kwargs["model"]
        self._hooks.append(chunk.register_forward_pre_hook(self._model_called))
        for block in self._blocks.get(chunk, ()):
            self._hooks.append(block.register_forward_pre_hook(self._before, with_kwargs=True))
            self._hooks.append(block.register_forward_hook(self._after))
        self._fetching = True
        self.stopwatch.start("data_ms")

    def end(self) -> None:
        self.stopwatch.stop("forward_ms")
        _remove(self._hooks)
        _remove(self._part_hooks)

    def leave_layer(self, *_: Any) -> None:
        if self._in_layer:
            (span, paces), self._in_layer = self._in_layer, None
            self._end_work(paces)
            self.stopwatch.stop(span)

    def _model_called(self, *_: Any) -> None:
        if self._fetching:
            self._fetching = False
            self.stopwatch.stop("data_ms")
            self.stopwatch.start("forward_ms")

    def _before(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The backward pass through a block runs from its output's gradient to its input's."""
        # A trainer may have called the model inside the chunk's wrappers.
        self._model_called()
        given = args[0] if args else kwargs.get("hidden_states")
        ends = functools.partial(self._layers_end, 2 * len(block.layers))
        _on_gradient(given if block.pre_process else block.input_tensor, ends)
        self._layers_begin(block, 1)

    def _after(self, block: Any, _: Any, output: Any) -> None:
        self._layers_end(len(block.layers))
        recomputed = block if block.config.recompute_granularity else None
        _on_gradient(output, functools.partial(self._layers_begin, recomputed, 0))
        if id(block) == self._counts_tokens and isinstance(output, torch.Tensor):
            self.stopwatch.count_tokens(output.shape[:-1].numel())

    def _layers_begin(self, block: TransformerBlock | None, paces: int, _: Any = None) -> None:
        """`block` is about to run forward, with `paces` for a layer: none to recompute it."""
        _remove(self._part_hooks)
        if block is not None and is_hybrid_block(block):
            self._hook_layers(block, paces)
        elif block is not None and block.config.num_moe_experts:
            self._hook_mlps(block)
        self.stopwatch.start("layer_ms")
        self._begin_work()

    def _layers_end(self, paces: int, _: Any = None) -> None:
        self.leave_layer()
        self._end_work(paces)
        self.stopwatch.stop("layer_ms")
        _remove(self._part_hooks)

    def _hook_layers(self, block: TransformerBlock, paces: int) -> None:
        """A hybrid model's layers are timed by kind."""
        for layer, kind in zip(block.layers, kinds_in(block), strict=True):
            span = PART_COLUMNS[kind]
            self._part_hooks += [
                layer.register_forward_pre_hook(functools.partial(self._enter_layer, span, paces)),
                layer.register_forward_hook(functools.partial(self._after_layer, span)),
            ]

    def _enter_layer(self, span: PartColumn, paces: int, *_: Any) -> None:
        # Going backward, one gradient ends a layer and begins the next.
        self.leave_layer()
        self._in_layer = span, paces
        self.stopwatch.start(span)
        self._begin_work()

    def _after_layer(self, span: PartColumn, _: Any, __: Any, output: Any) -> None:
        self.leave_layer()
        hidden = output[0] if isinstance(output, tuple) else output
        _on_gradient(hidden, functools.partial(self._enter_layer, span, 2))

    def _hook_mlps(self, block: TransformerBlock) -> None:
        """Experts take as long as the router makes them, so they are timed apart from the rest."""
        for layer, kind in zip(block.layers, kinds_in(block), strict=True):
            if (mlp := getattr(layer, "mlp", None)) is not None:
                span = PART_COLUMNS[kind[-1]]
                self._part_hooks += [
                    mlp.register_forward_pre_hook(functools.partial(self._before_mlp, span)),
                    mlp.register_forward_hook(functools.partial(self._after_mlp, span)),
                ]

    def _before_mlp(self, span: PartColumn, _: Any, args: tuple[Any, ...]) -> None:
        _on_gradient(args[0] if args else None, lambda _: self._cross(self.stopwatch.stop, span))
        self._cross(self.stopwatch.start, span)

    def _after_mlp(self, span: PartColumn, _: Any, __: Any, output: Any) -> None:
        self._cross(self.stopwatch.stop, span)
        hidden = output[0] if isinstance(output, tuple) else output
        _on_gradient(hidden, lambda _: self._cross(self.stopwatch.start, span))

    def _cross(self, mark: Callable[[Span], None], span: PartColumn) -> None:
        """A drill stretches each part of a layer on its own, as a slow device does."""
        self._end_work(0)
        mark(span)
        self._begin_work()

    def _begin_work(self) -> None:
        if self._pacer and self._pacer.stretching:
            self._pacer.begin_work()

    def _end_work(self, paces: int) -> None:
        if self._pacer and self._pacer.stretching:
            self._pacer.end_work(paces)


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


def _on_gradient(tensor: Any, callback: Callable[[Any], None]) -> None:
    if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
        tensor.register_hook(callback)
