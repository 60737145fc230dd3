"""Run each step with the replicas' agreed shares of its micro-batches."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import (
    get_current_global_batch_size,
    get_num_microbatches,
)
from megatron.core.pipeline_parallel import schedules
from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

from failslow.topology.layout import Topology
from megatron_patches.adapters.megatron_lm import release, remedies
from megatron_patches.adapters.megatron_lm.arguments import fits
from megatron_patches.adapters.megatron_lm.shares import Feed, MeetingWatch
from megatron_patches.distributed.collectives import on_any_rank


class Balance:
    """Megatron's own count stays even, and with it the consumed samples and the learning rate."""

    def __init__(self, topology: Topology, refusals: remedies.Refusals) -> None:
        self._topology, self._refusals = topology, refusals
        self._replica = topology.replica_of(dist.get_rank())
        self._feed: Feed | None = None
        self._foreign_loader = False
        self._watch: MeetingWatch | None = None
        self._in_force: tuple[int, ...] = ()
        self.shares: tuple[int, ...] = ()
        """Empty where they cannot be moved."""

    def adopt(self, loader: Any) -> Any:
        """Returns what Megatron should read training batches from."""
        if loader is None or "rebalance" in self._refusals or self._topology.dp == 1:
            return loader
        if type(getattr(loader, "batch_sampler", None)) is not MegatronPretrainingSampler:
            self._foreign_loader = True
            return loader
        self._feed = Feed(loader, release.counters().consumed_train_samples)
        return self._feed

    def begin(self, wanted: tuple[int, ...]) -> None:
        """Call on all ranks, before the first step."""
        if get_current_global_batch_size() != release.setting("global_batch_size"):
            self._refuse("its batch size was still ramping up when these workers started")
        if self._topology.dp > 1 and "rebalance" not in self._refusals:
            if on_any_rank(self._foreign_loader) | (not on_any_rank(self._feed is not None)):
                self._refuse("its batches do not come from Megatron's sequential sampler")
        if "rebalance" in self._refusals:
            return
        self.shares = self._in_force = (get_num_microbatches(),) * self._topology.dp
        if self._topology.dp > 1:
            self._watch = MeetingWatch(
                lambda rank: self._topology.replica_of(rank) == self._replica
            )
            self._weigh_losses_evenly()
            self.follow(wanted)

    def follow(self, wanted: tuple[int, ...]) -> None:
        """Call between steps."""
        if "rebalance" in self._refusals:
            return
        if fits(wanted, len(self.shares), sum(self.shares)):
            self.shares = wanted
        # The first step is even, as it has yet to show that uneven ones are safe.
        if self.shares != self._in_force and not self._watch:
            self._in_force = self.shares
            if self._feed:
                self._feed.reshare(self.shares, release.counters().consumed_train_samples)

    def schedule(self, forward_backward: Callable[..., Any]) -> Callable[..., Any]:
        def run_own_share(**arguments: Any) -> Any:
            losses = forward_backward(**arguments | {"num_microbatches": own})
            if self._watch:
                # Megatron logs a plain number as one replica's mean, which a shift would change.
                reported = losses[0].values() if losses else ()
                self._watch.met |= any(torch.as_tensor(each).numel() == 1 for each in reported)
            return losses

        if not self.shares or "rebalance" in self._refusals:
            return forward_backward
        own = self._in_force[self._replica]
        return run_own_share

    def judge_first_step(self) -> bool:
        """Call on all ranks after every step. True if shifts have just been ruled out."""
        watch, self._watch = self._watch, None
        if not watch or not on_any_rank(watch.met):
            return False
        self.shares = self._in_force
        self._refuse(
            "its forward step or loss function reduces over replicas in each micro-batch, or "
            "reports no [sum, tokens] pair"
        )
        return True

    def _refuse(self, why: str) -> None:
        remedies.refuse(self._refusals, ["rebalance"], why)

    def _weigh_losses_evenly(self) -> None:
        """Megatron divides each loss by this count, and then averages over the replicas."""
        forward_step, even = schedules.forward_step, get_num_microbatches()

        @functools.wraps(forward_step)
        def weighed(func: Any, batches: Any, model: Any, count: int, *more: Any, **kw: Any) -> Any:
            step = functools.partial(forward_step, func, batches, model)
            if not model.training:
                return step(count, *more, **kw)
            if not self._watch:
                return step(even, *more, **kw)
            with self._watch.watching():
                return step(even, *more, **kw)

        schedules.forward_step = weighed
