"""What a rank takes from a snapshot for its shards, where that is not just their bytes.

A moment in FP16 or FP8 has one factor for each rank's slice, and slices differ between splits.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence

import torch

from failslow.protocol.worker_messages import Assignment
from megatron_patches.state.gathering import spans_beside
from megatron_patches.state.memory_folder import MemoryFolder
from megatron_patches.state.shards import FACTOR, Scaled, Shard


class Arrival:
    """Every rank makes one, fills `wanted`, checks the sum of `counted`, and calls `finish`."""

    def __init__(
        self, shards: Sequence[Shard], version: int, memory: MemoryFolder, assignment: Assignment
    ) -> None:
        moments = [(shard, shard.scaled) for shard in shards if shard.scaled]
        apart = {name for shard, _ in moments for name in (shard.name, shard.name + FACTOR)}
        self.wanted = [shard for shard in shards if shard.name not in apart]
        self.counted = list(self.wanted)
        self._wide: list[tuple[Scaled, torch.Tensor]] = []
        self._narrow: list[tuple[Scaled, list[int], list[torch.Tensor]]] = []
        if version == 1:
            for shard, moment in moments:
                self._want_wide(shard, moment)
            return
        starts: dict[str, set[int]] = defaultdict(set)
        for span in spans_beside([shard.span for shard, _ in moments], FACTOR, memory, assignment):
            starts[span.name].add(span.start // torch.float32.itemsize)
        for shard, moment in moments:
            self._want_narrow(shard, moment, sorted(starts[shard.name + FACTOR]))

    def finish(self) -> None:
        """At most one slice is in 32 bits on the device at a time. A step has them all so."""
        for moment, values in self._wide:
            moment.assign(values)
        for moment, starts, factors in self._narrow:
            moment.apply_factors(starts, factors)

    def _want_wide(self, shard: Shard, moment: Scaled) -> None:
        """Format 1 has the values in 32 bits. They wait on the host."""
        values = torch.empty(shard.tensor.shape, dtype=torch.float32, device="cpu")
        self.wanted.append(shard._replace(tensor=values))
        self.counted.append(self.wanted[-1])
        self._wide.append((moment, values))

    def _want_narrow(self, shard: Shard, moment: Scaled, starts: list[int]) -> None:
        """`starts` are those of the slices that were written."""
        first = bisect.bisect_right(starts, shard.start)
        end = bisect.bisect_left(starts, shard.start + shard.tensor.numel())
        # Where none begins early enough, asking for one makes all ranks see the gap.
        starts = starts[first - 1 : end] if first else [shard.start]
        factors = [
            shard.factor(start, torch.empty(1, dtype=torch.float32, device="cpu"))
            for start in starts
        ]
        self.wanted += [shard, *factors]
        # Several ranks may need a factor. It counts on that which holds its first element.
        self.counted += [shard, *(each for each in factors if each.start >= shard.start)]
        offsets = [max(0, start - shard.start) for start in starts]
        self._narrow.append((moment, offsets, [each.tensor for each in factors]))
