"""The forward and backward passes over a global batch."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from failslow.config.settings import TrainerSettings
from megatron_patches.adapters.bundled import data
from megatron_patches.distributed.collectives import exchange_device


def run_batch(
    settings: TrainerSettings, model: Any, dataset: Any, first: int, shares: Sequence[int]
) -> list[torch.Tensor]:
    """Run this replica's share of a global batch. The last stage gets (loss, tokens) sums."""
    replica = parallel_state.get_data_parallel_rank()
    size, own = settings.micro_batch_size, shares[replica]
    first += size * sum(shares[:replica])
    # Megatron averages over a replica's micro-batches and then over replicas. This weight
    # turns that into the mean over all micro-batches, however they are shared out.
    weight = own * len(shares) / sum(shares)
    return get_forward_backward_func()(
        forward_step_func=functools.partial(_forward, weight=weight),
        data_iterator=data.micro_batches(dataset, first, settings, exchange_device()),
        model=[model],
        num_microbatches=own,
        seq_length=settings.seq_length,
        micro_batch_size=size,
        forward_only=not model.training,
    )


def mean_loss(totals: list[torch.Tensor]) -> float | None:
    """Over all replicas. Only the last stage has one."""
    if not totals:
        return None
    total = torch.stack(totals).double().sum(dim=0)
    if parallel_state.get_data_parallel_world_size() > 1:
        dist.all_reduce(total, group=parallel_state.get_data_parallel_group())
    return (total[0] / total[1]).item()


def _forward(batches: Iterator[data.Batch], model: Any, weight: float) -> tuple[torch.Tensor, Any]:
    is_end = parallel_state.is_pipeline_first_stage() or parallel_state.is_pipeline_last_stage()
    batch = next(batches) if is_end else {}

    def weighted_loss(losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        total, tokens = (losses.float() * batch["loss_mask"]).sum(), batch["loss_mask"].sum()
        return total * weight, tokens.to(torch.int), torch.stack([total.detach(), tokens])

    output = model(batch.get("tokens"), batch.get("position_ids"), None, labels=batch.get("labels"))
    return output, weighted_loss
