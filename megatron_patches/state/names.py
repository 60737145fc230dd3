"""Global names for a rank's weights and buffers, the same at any split of the layers.

`tp0of2/decoder.layers.5.mlp.linear_fc1.weight` is the first tensor-parallel half of that weight in
the model's fifth layer. An expert's begins with `ep1of4.etp0of1/` instead, as ranks that hold other
experts use the same local names. What may differ between replicas begins with `tp0of2.dp3/`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from megatron.core import parallel_state as ranks
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_patches.state.shards import Shard

# Rotary frequencies, masks and caches follow from the arguments, and may grow with the input.
RECOMPUTED = re.compile(r"(^|_)(inv_freq|freqs|mask|cached?|cos|sin)(_|$)")


class Holders(NamedTuple):
    """Which part of a tensor this rank holds, how many replicas hold it, and which this one is."""

    name: str
    copies: int
    replica: int


class Place(NamedTuple):
    """A module, and where it is in the whole model."""

    module: torch.nn.Module
    path: str
    """Empty, or it ends with a dot."""
    part: Holders
    layer: str
    """The path of the layer that it moves with. Empty for what belongs to none."""
    chunk: int
    """Its chunk's position in the pipeline."""

    def own(self, key: str, tensor: torch.Tensor) -> Shard:
        """For what the passes change, each replica by its own samples."""
        where = "" if self.layer else f"chunk{self.chunk}."
        name = f"{self.part.name}.dp{self.part.replica}/{where}{self.path}{key}"
        return Shard(name, 0, tensor, early=True, replica=self.part.replica)


def unwrapped(chunk: torch.nn.Module) -> torch.nn.Module:
    while hasattr(chunk, "module"):
        chunk = chunk.module
    return chunk


def find_places(chunks: Sequence[torch.nn.Module]) -> list[Place]:
    stage = ranks.get_pipeline_model_parallel_rank()
    stages = ranks.get_pipeline_model_parallel_world_size()
    return [
        place
        for index, chunk in enumerate(chunks)
        for place in _chunk_places(unwrapped(chunk), index * stages + stage)
    ]


def model_shards(places: Sequence[Place]) -> list[Shard]:
    """They hold the model's own tensors, whole. Raises ValueError where two would get one name."""
    shards: dict[str, Shard] = {}
    seen: set[int] = set()
    for place in places:
        for shard in _module_shards(place):
            if id(shard.tensor) not in seen:
                seen.add(id(shard.tensor))
                if shards.setdefault(shard.name, shard) is not shard:
                    raise ValueError(f"two model chunks hold {shard.name}")
    return list(shards.values())


def _module_shards(place: Place) -> Iterator[Shard]:
    """Not from `state_dict`, for which Transformer Engine waits for the GPU and pickles."""
    module, path, part = place.module, place.path, place.part
    for key, weight in module._parameters.items():
        if weight is not None:
            held = _holders(weight, part)
            yield Shard(f"{held.name}/{path}{key}", 0, weight, held.copies, replica=held.replica)
    for key, buffer in module._buffers.items():
        if buffer is None:
            continue
        if key == "expert_bias" and hasattr(module, "_maintain_float32_expert_bias"):
            # A new 16-bit model has it in 16 bits until its first pass. Replicas agree on it.
            module._maintain_float32_expert_bias()
            name = f"{part.name}/{path}{key}"
            yield Shard(name, 0, buffer, part.copies, early=True, replica=part.replica)
        elif key not in module._non_persistent_buffers_set or not RECOMPUTED.search(key):
            yield place.own(key, buffer)


def _holders(weight: torch.Tensor, part: Holders) -> Holders:
    if not getattr(weight, "allreduce", True):
        return _expert_part()
    if part.name.startswith("ep"):
        # Without expert parallelism, 0.16 averages an expert's gradients only over the dense
        # replicas, so its copies on tensor-parallel ranks drift apart.
        dense = _dense_part()
        return Holders(f"{dense.name}.{part.name}", min(dense.copies, part.copies), dense.replica)
    return part


def _chunk_places(model: torch.nn.Module, chunk: int) -> Iterator[Place]:
    paths = {module: f"{path}." if path else "" for path, module in model.named_modules()}
    layers = {
        paths[layer]: f"{path}layers.{layer.layer_number}."
        for block, path in paths.items()
        if isinstance(block, TransformerBlock | MultiTokenPredictionBlock)
        for layer in block.layers
    }
    # Megatron's own mark, `allreduce`, misses experts that are split by tensor parallelism alone.
    experts = tuple(f"{path}experts." for m, path in paths.items() if isinstance(m, BaseMoELayer))
    dense, expert = _dense_part(), _expert_part()
    for module, local in paths.items():
        prefix = next((path for path in layers if local.startswith(path)), "")
        layer = layers.get(prefix, "")
        path = layer + local.removeprefix(prefix)
        if local.startswith("embedding.") and not getattr(model, "pre_process", True):
            # Multi-token prediction has a copy, of which Megatron keeps only the words equal.
            path = f"mtp.{path}"
        yield Place(module, path, expert if local.startswith(experts) else dense, layer, chunk)


def _dense_part() -> Holders:
    tp = f"{ranks.get_tensor_model_parallel_rank()}of{ranks.get_tensor_model_parallel_world_size()}"
    replicas = ranks.get_data_parallel_group(with_context_parallel=True)
    return Holders(f"tp{tp}", replicas.size(), replicas.rank())


def _expert_part() -> Holders:
    ep = f"{ranks.get_expert_model_parallel_rank()}of{ranks.get_expert_model_parallel_world_size()}"
    etp_size = ranks.get_expert_tensor_parallel_world_size()
    etp = f"{ranks.get_expert_tensor_parallel_rank()}of{etp_size}"
    replicas = ranks.get_expert_data_parallel_group()
    return Holders(f"ep{ep}.etp{etp}", replicas.size(), replicas.rank())
