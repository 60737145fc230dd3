"""Attach a session's stopwatch and drills to a megatron-core model."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_patches.drill import Drills
from megatron_patches.patching import require
from megatron_patches.session import Session
from megatron_patches.stopwatch import Span, Stopwatch


def blocks(chunks: Sequence[torch.nn.Module]) -> Iterator[TransformerBlock]:
    for chunk in chunks:
        yield from (module for module in chunk.modules() if isinstance(module, TransformerBlock))


def layers_held(chunks: Sequence[torch.nn.Module]) -> tuple[int, ...]:
    return tuple(layer.layer_number - 1 for block in blocks(chunks) for layer in block.layers)


def instrument(session: Session, chunks: Sequence[torch.nn.Module], optimizer: Any) -> None:
    stopwatch = session.stopwatch
    forward_step = require(schedules, "forward_step", "forward_step_func")
    backward_step = require(schedules, "backward_step", "output_tensor")

    # All that a forward step does before it calls the model is to fetch its batch.
    @functools.wraps(forward_step)
    def timed_forward_step(*args: Any, **kwargs: Any) -> Any:
        stopwatch.start("data_ms")
        result = forward_step(*args, **kwargs)
        stopwatch.stop("forward_ms")
        return result

    def model_called(*_: Any) -> None:
        stopwatch.stop("data_ms")
        stopwatch.start("forward_ms")

    schedules.forward_step = timed_forward_step
    schedules.backward_step = _timed(stopwatch, "backward_ms", backward_step)
    optimizer.step = _timed(stopwatch, "optimizer_ms", optimizer.step)
    for chunk in chunks:
        chunk.register_forward_pre_hook(model_called)

    for index, block in enumerate(blocks(chunks)):
        _watch_layers(block, stopwatch, session.drills, counts_tokens=index == 0)


def _timed(stopwatch: Stopwatch, span: Span, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        stopwatch.start(span)
        result = function(*args, **kwargs)
        stopwatch.stop(span)
        return result

    return timed


def _watch_layers(
    block: TransformerBlock, stopwatch: Stopwatch, drills: Drills, counts_tokens: bool
) -> None:
    """The backward pass through a block runs from its output's gradient to its input's."""
    count = len(block.layers)

    def begin(_: Any = None) -> None:
        stopwatch.start("layer_ms")
        if drills.stretching:
            drills.begin_work()

    def end(_: Any = None, paces: int = 2 * count) -> None:
        if drills.stretching:
            drills.end_work(paces)
        stopwatch.stop("layer_ms")

    def on_gradient(tensor: Any, callback: Callable[[Any], None]) -> None:
        wanted = stopwatch.timing or drills.stretching
        if wanted and isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            tensor.register_hook(callback)

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = args[0] if args else kwargs.get("hidden_states")
        on_gradient(given if block.pre_process else block.input_tensor, end)
        begin()

    def after(_: Any, args: Any, output: Any) -> None:
        end(paces=count)
        on_gradient(output, begin)
        if counts_tokens and isinstance(output, torch.Tensor):
            stopwatch.count_tokens(output.shape[:-1].numel())

    block.register_forward_pre_hook(before, with_kwargs=True)
    block.register_forward_hook(after)
