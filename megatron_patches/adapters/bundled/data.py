"""Megatron's GPT datasets, read by global sample index so that any replica can take any sample."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.gpt_dataset import (
    GPTDataset,
    GPTDatasetConfig,
    MockGPTDataset,
    MockGPTLowLevelDataset,
)
from megatron.core.tokenizers import MegatronTokenizer, megatron_tokenizer

from failslow.config.settings import TrainerSettings
from failslow.errors import UserError

Batch = dict[str, torch.Tensor]


class _Config(GPTDatasetConfig):
    # Newer releases derive it in a property, which this makes writable again.
    split_matrix: Any = None


class _CountingDocuments(MockGPTLowLevelDataset):
    """Each document counts upwards from its own first token, which a model can learn."""

    size = 2000
    max_sequence_length = 512

    def __getitem__(self, index: int) -> np.ndarray:
        count = index + np.arange(self.sequence_lengths[index] - 1)
        return np.append(count % (self.vocab_size - 1), self.eod_token).astype(np.int64)


class _CountingDataset(MockGPTDataset):
    @staticmethod
    def build_low_level_dataset(dataset_path: str | None, config: Any) -> _CountingDocuments:
        return _CountingDocuments(config.tokenizer)


def _build_tokenizer(settings: TrainerSettings) -> Any:
    path, files = settings.tokenizer_model, {}
    if settings.vocab_file:
        path, library = Path("GPT2BPETokenizer"), "megatron"
        files = {"vocab_file": str(settings.vocab_file), "merges_file": str(settings.merge_file)}
    elif path:
        library = "huggingface" if path.is_dir() else "sentencepiece"
    else:
        return _null_tokenizer(settings.vocab_size)
    try:
        tokenizer = MegatronTokenizer.from_pretrained(str(path), {"library": library}, **files)
    except Exception as error:
        raise UserError(
            f"Cannot load the tokenizer: {error!r}. Check its files, and install "
            "failslow's `tokenizers` extra."
        ) from error
    if tokenizer.vocab_size > settings.vocab_size:
        raise UserError(f"The tokenizer needs --vocab-size {tokenizer.vocab_size} or more.")
    return tokenizer


def _null_tokenizer(vocab_size: int) -> Any:
    renamed = "null" not in getattr(megatron_tokenizer, "TOKENIZER_LIBRARIES", ())
    library = "null-text" if renamed else "null"
    tokenizer = MegatronTokenizer.from_pretrained(None, {"library": library}, vocab_size=vocab_size)
    # Some versions add the end-of-document token on top of the size asked for.
    extra = tokenizer.vocab_size - vocab_size
    return MegatronTokenizer.from_pretrained(
        None, {"library": library}, vocab_size=vocab_size - extra
    )


def build_datasets(settings: TrainerSettings, cache: Path) -> tuple[GPTDataset, GPTDataset | None]:
    """The training and validation sets. With a process group, every rank must call this."""
    config = _Config(
        random_seed=settings.seed,
        sequence_length=settings.seq_length,
        blend=([str(settings.data_path)], None) if settings.data_path else None,
        split=settings.split,
        path_to_cache=str(cache) if settings.data_path else None,
        tokenizer=_build_tokenizer(settings),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    # Megatron would split mock data evenly, and build a test set that nothing here reads.
    shares = convert_split_vector_to_split_matrix(parse_and_normalize_split(settings.split))
    validations = settings.iter // settings.eval_interval if settings.eval_interval else 0
    config.split_matrix = [shares[0], shares[1] if validations else None, None]
    batches = [settings.iter, validations * settings.eval_iters, 0]
    sizes = [count * settings.global_batch_size for count in batches]
    kind = GPTDataset if settings.data_path else _CountingDataset
    try:
        train, valid, _ = BlendedMegatronDatasetBuilder(kind, sizes, lambda: True, config).build()
    except (AssertionError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"Cannot build datasets from {settings.data_path} with --split {settings.split}: "
            f"{error!r}. Check that it is in Megatron's indexed format, and that each share has "
            "documents."
        ) from error
    return train, valid


def micro_batches(
    dataset: GPTDataset, first: int, settings: TrainerSettings, device: torch.device
) -> Iterator[Batch]:
    """Consecutive micro-batches from sample `first` on."""
    size = settings.micro_batch_size
    for start in range(first, len(dataset) - size + 1, size):
        batch = torch.utils.data.default_collate([dataset[i] for i in range(start, start + size)])
        if (largest := int(batch["labels"].max())) >= settings.vocab_size:
            raise UserError(f"The corpus holds token {largest}. Raise --vocab-size above it.")
        yield {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
