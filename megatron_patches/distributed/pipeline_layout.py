"""A split of the layers, as Megatron writes it."""

from collections.abc import Sequence


def pipeline_layout(layers: Sequence[int]) -> str:
    """Megatron's notation: `Et*3|t*5L` is the embedding and 3 layers, then 5 and the loss."""
    return "E" + "|".join(f"t*{count}" for count in layers) + "L"
