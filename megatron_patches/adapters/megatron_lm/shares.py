"""Give replicas different numbers of a step's micro-batches, unknown to Megatron's counters."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist


class ShareSampler:
    """Wraps Megatron's sequential sampler. Each step has the same micro-batches as with that."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.first: int = sampler.consumed_samples
        self.shares: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[list[int]]:
        if len(set(self.shares)) > 1:
            return self._uneven(self.first, self.shares)
        self._sampler.consumed_samples = self.first
        return iter(self._sampler)

    def _uneven(self, first: int, shares: Sequence[int]) -> Iterator[list[int]]:
        size, replica = self._sampler.micro_batch_size, self._sampler.data_parallel_rank
        batch, before = size * sum(shares), sum(shares[:replica])
        for step_start in range(first, self._sampler.total_samples - batch + 1, batch):
            for index in range(before, before + shares[replica]):
                start = step_start + index * size
                yield list(range(start, start + size))


class Feed:
    """Stands in for the training loader, which has read ahead by the time the shares change."""

    def __init__(self, loader: Any, consumed: int) -> None:
        self._loader, self._sampler = loader, ShareSampler(loader.batch_sampler)
        # The loader forbids the assignment, lest its other settings disagree with the sampler.
        vars(loader)["batch_sampler"] = self._sampler
        # With --phase-transition-iterations a dataset starts in the middle of the run.
        self._offset = consumed - self._sampler.first
        self._batches: Iterator[Any] = iter(())

    def __iter__(self) -> "Feed":
        self._batches = iter(self._loader)
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def reshare(self, shares: Sequence[int], consumed: int) -> None:
        """Drop what was read ahead, and go on after `consumed` samples."""
        self._sampler.shares, self._sampler.first = shares, consumed - self._offset
        # A loader draws a seed each time that it starts.
        with torch.random.fork_rng(devices=[]):
            iter(self)


class MeetingWatch:
    """Finds out whether replicas call a collective together within a micro-batch.

    With uneven shares, one of them would wait in such a call for ever.
    """

    _CALLS = ("all_reduce", "all_gather", "all_gather_into_tensor", "all_gather_object", "barrier")

    def __init__(self, same_replica: Callable[[int], bool]) -> None:
        self._same_replica = same_replica
        self.met = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        originals = {name: getattr(dist, name) for name in (*self._CALLS, "broadcast", "reduce")}
        vars(dist).update({name: self._watched(call) for name, call in originals.items()})
        try:
            yield
        finally:
            vars(dist).update(originals)

    def _watched(self, collective: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())
            group = next((g for g in given if isinstance(g, dist.ProcessGroup)), dist.group.WORLD)
            self.met |= not all(map(self._same_replica, dist.get_process_group_ranks(group)))
            return collective(*args, **kwargs)

        return watched
