"""How megatron-core has arranged the ranks, and the layers on them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from failslow.topology.layout import Topology
from megatron_patches.distributed.collectives import gather

_HYBRID = ("HybridStack", "MambaStack")


def megatron_topology() -> Topology:
    """Call once its process groups exist."""
    tp = parallel_state.get_tensor_model_parallel_world_size()
    pp = parallel_state.get_pipeline_model_parallel_world_size()
    cp = parallel_state.get_context_parallel_world_size()
    return Topology(
        tp=tp,
        pp=pp,
        dp=dist.get_world_size() // (tp * pp * cp),
        cp=cp,
        ep=parallel_state.get_expert_model_parallel_world_size(),
        chunks=parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1,
    )


def is_a(module: torch.nn.Module, *kinds: str) -> bool:
    """By name, as not every release has these classes, and some need a GPU to be imported."""
    return any(kind.__name__ in kinds for kind in type(module).__mro__)


def is_block(module: torch.nn.Module) -> bool:
    """A stack of the layers that move. Multi-token prediction's do not."""
    stack = is_a(module, "TransformerBlock", *_HYBRID)
    return stack and not getattr(module, "is_mtp_layer", False)


def blocks(chunks: Sequence[torch.nn.Module]) -> Iterator[Any]:
    for chunk in chunks:
        yield from filter(is_block, chunk.modules())


def is_hybrid(chunks: Sequence[torch.nn.Module]) -> bool:
    return any(is_a(block, *_HYBRID) for block in blocks(chunks))


def layers_held(chunks: Sequence[torch.nn.Module]) -> tuple[int, ...]:
    return tuple(layer.layer_number - 1 for block in blocks(chunks) for layer in block.layers)


def has_experts(layer: torch.nn.Module) -> bool:
    return hasattr(getattr(layer, "mlp", None), "experts")


def expert_layers(chunks: Sequence[torch.nn.Module]) -> tuple[int, ...]:
    """Of the whole model. Every rank calls it."""
    layers = (layer for block in blocks(chunks) for layer in block.layers)
    own = [each.layer_number - 1 for each in layers if has_experts(each)]
    return tuple(sorted({number for held in gather(own) for number in held}))
