"""Copy a rank's shards off its device into its node's memory, beside the trainer's passes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from megatron_patches.state.captures import outside_captures, watch_captures
from megatron_patches.state.idle_time import IdleTime
from megatron_patches.state.memory_folder import MemoryFolder, Pace
from megatron_patches.state.shards import Shard, ShardSet
from megatron_patches.state.snapshot_header import Sums

Write = Callable[[MemoryFolder], None]
"""For the snapshots' thread. The passes may run until it returns, but no update."""


class SnapshotWriter:
    """Make it in the trainer's thread."""

    def __init__(self, gpu: int | None) -> None:
        self._gpu = gpu
        self._stream = None if gpu is None else torch.cuda.Stream()
        self._paced: Pace = iter if self._stream else IdleTime().during
        if self._stream:
            watch_captures()

    def prepare(
        self,
        shards: Sequence[Shard],
        header: Shard,
        elsewhere: Callable[[Shard], bool],
        to_copy: bool,
    ) -> Write:
        """Call in the trainer's thread, between two steps.

        The sums go into the first numbers of `header`. With `to_copy`, another node is to get
        the shards that are not `elsewhere` already.
        """
        shards = list(map(_for_the_copy, shards))
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        return functools.partial(self._write, shards, header, elsewhere, to_copy)

    def _write(
        self,
        shards: Sequence[Shard],
        header: Shard,
        elsewhere: Callable[[Shard], bool],
        to_copy: bool,
        folder: MemoryFolder,
    ) -> None:
        unique = [header, *(shard for shard in shards if not elsewhere(shard))]
        ordered = ShardSet([*unique, *filter(elsewhere, shards)])
        offer = folder.lay_out(ordered, len(unique) if to_copy else 0)
        with self._side_stream():
            # The copy takes longest, so it does not wait for the sums.
            offer.copy(self._paced)
            sums = Sums.of(shards, self._paced)
        header.tensor[: len(sums)] = torch.tensor(sums, device="cpu")
        offer.copy_again(header.name)
        offer.publish()

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        """Its work is over when this ends, also after an error: the update comes next."""
        if not self._stream:
            yield
            return
        with outside_captures(), torch.cuda.device(self._gpu), torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()


def _for_the_copy(shard: Shard) -> Shard:
    """Its thread gets tensor objects of its own, as the trainer changes those of weights."""
    tensor = shard.tensor.detach()
    return shard._replace(tensor=tensor.clone() if shard.early else tensor)
