"""Global names for a rank's weights and buffers, the same at any split of the layers.

`tp0of2/decoder.layers.5.mlp.linear_fc1.weight` is the first tensor-parallel half of that weight in
the model's fifth layer. An expert's begins with `ep1of4.etp0of1/` instead, as ranks that hold other
experts use the same local names.
"""

from collections.abc import Iterator, Sequence

import torch
from megatron.core import parallel_state as ranks
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from megatron.core.transformer.transformer_block import TransformerBlock

from megatron_patches.state.shards import Shard

# Multi-token prediction has a copy of the embedding, which Megatron keeps equal to the first.
_TIED = "embedding."


def model_shards(chunks: Sequence[torch.nn.Module]) -> list[Shard]:
    """They hold the model's own tensors. Raises ValueError where two would get one name."""
    shards = [shard for chunk in chunks for shard in _chunk_shards(chunk)]
    seen: set[str] = set()
    for name, *_ in shards:
        if name in seen and not name.partition("/")[2].startswith(_TIED):
            raise ValueError(f"two model chunks hold {name}")
        seen.add(name)
    return shards


def _chunk_shards(chunk: torch.nn.Module) -> Iterator[Shard]:
    while hasattr(chunk, "module"):
        chunk = chunk.module
    paths = {module: path for path, module in chunk.named_modules()}
    layers = {
        f"{paths[layer]}.": f"{path}.layers.{layer.layer_number}."
        for block, path in paths.items()
        if isinstance(block, TransformerBlock | MultiTokenPredictionBlock)
        for layer in block.layers
    }
    # Megatron's own mark, `allreduce`, misses experts that are split by tensor parallelism alone.
    experts = tuple(f"{path}.experts." for m, path in paths.items() if isinstance(m, BaseMoELayer))
    for local_name, tensor in chunk.state_dict(keep_vars=True).items():
        if isinstance(tensor, torch.Tensor) and not local_name.endswith("_extra_state"):
            is_expert = local_name.startswith(experts) or not getattr(tensor, "allreduce", True)
            part, copies = _expert_part() if is_expert else _dense_part()
            prefix = next((path for path in layers if local_name.startswith(path)), "")
            name = layers.get(prefix, "") + local_name.removeprefix(prefix)
            yield Shard(f"{part}/{name}", 0, tensor, copies)


def _dense_part() -> tuple[str, int]:
    """Which part of a tensor this rank holds, and how many ranks hold that part."""
    tp = f"{ranks.get_tensor_model_parallel_rank()}of{ranks.get_tensor_model_parallel_world_size()}"
    return f"tp{tp}", ranks.get_data_parallel_world_size(with_context_parallel=True)


def _expert_part() -> tuple[str, int]:
    ep = f"{ranks.get_expert_model_parallel_rank()}of{ranks.get_expert_model_parallel_world_size()}"
    etp_size = ranks.get_expert_tensor_parallel_world_size()
    etp = f"{ranks.get_expert_tensor_parallel_rank()}of{etp_size}"
    return f"ep{ep}.etp{etp}", ranks.get_expert_data_parallel_world_size()
