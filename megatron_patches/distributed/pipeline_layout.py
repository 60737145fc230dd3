"""A split of the layers, as Megatron writes it."""

from collections.abc import Sequence

LAYOUT, PATTERN = "pipeline_model_parallel_layout", "hybrid_layer_pattern"
"""Megatron's arguments for the split of a GPT, and of a hybrid model."""
_LETTERS = {"embedding": "E", "mtp": "m", "loss": "L"}


def pipeline_layout(layers: Sequence[int], others: Sequence[Sequence[str]] = ()) -> str:
    """Megatron's notation: `Et*3|t*5L` is the embedding and 3 layers, then 5 and the loss.

    `others` names what else each chunk holds. By default that is just those two.
    """
    chunks = []
    for count, held in zip(layers, others or usual_parts(len(layers)), strict=True):
        letters = "".join(_LETTERS.get(name, "") for name in held)
        chunks.append("E" * ("E" in letters) + f"t*{count}" + letters.replace("E", ""))
    return "|".join(chunks)


def usual_parts(chunks: int, prediction_layers: int = 0) -> list[list[str]]:
    parts: list[list[str]] = [[] for _ in range(chunks)]
    parts[0].append("embedding")
    parts[-1] += ["mtp"] * prediction_layers + ["loss"]
    return parts
