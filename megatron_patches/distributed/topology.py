"""How megatron-core has arranged the ranks, and the layers on them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from failslow.measure.step import PART_COLUMNS
from failslow.topology.layout import Topology
from megatron_patches.distributed.collectives import gather

_HYBRID = ("HybridStack", "MambaStack")
_DENSE = "*-"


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


def is_hybrid_block(block: torch.nn.Module) -> bool:
    return is_a(block, *_HYBRID)


def is_hybrid(chunks: Sequence[torch.nn.Module]) -> bool:
    return any(map(is_hybrid_block, blocks(chunks)))


def layers_held(chunks: Sequence[torch.nn.Module]) -> tuple[int, ...]:
    return tuple(layer.layer_number - 1 for block in blocks(chunks) for layer in block.layers)


def kinds_in(block: Any) -> list[str]:
    """The parts of each of its layers, in the symbols of a hybrid pattern."""
    if is_hybrid_block(block):
        # A kind that a later release adds is taken for attention.
        return [kind if kind in PART_COLUMNS else "*" for kind in block.layer_type_list]
    mlps = (getattr(layer, "mlp", None) for layer in block.layers)
    return ["*E" if hasattr(mlp, "experts") else _DENSE for mlp in mlps]


def layer_kinds(chunks: Sequence[torch.nn.Module]) -> tuple[str, ...]:
    """Of the whole model, or none for a dense transformer. Every rank calls it."""
    own = [kind for block in blocks(chunks) for kind in kinds_in(block)]
    found = gather(list(zip(layers_held(chunks), own, strict=True)))
    held = [layer for each in found for layer in each]
    # An encoder's layers have numbers of their own, which the decoder's share.
    kinds = {number: kind for number, kind in held if kind != _DENSE}
    count = 1 + max(number for number, _ in held) if kinds else 0
    return tuple(kinds.get(number, _DENSE) for number in range(count))
