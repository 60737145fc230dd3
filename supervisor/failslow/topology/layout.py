"""How a job's ranks are arranged."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """Megatron's default rank order: tensor index fastest, then context, replica and stage.

    The `*_of` methods also take numpy arrays of ranks.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    """Expert parallelism adds no ranks: it spreads the experts over those of a stage."""
    chunks: int = 1
    """Model chunks on each rank. With more than one, the stages are virtual."""

    @property
    def world_size(self) -> int:
        return self.shards * self.pp * self.dp

    @property
    def shards(self) -> int:
        """The ranks that work on one micro-batch in one stage together."""
        return self.tp * self.cp

    def stage_of(self, rank: int) -> int:
        return rank // (self.shards * self.dp)

    def replica_of(self, rank: int) -> int:
        return rank // self.shards % self.dp

    def shard_of(self, rank: int) -> int:
        return rank % self.shards

    def rank_at(self, stage: int, replica: int, shard: int = 0) -> int:
        return (stage * self.dp + replica) * self.shards + shard

    def layers_by_stage(self, split: Sequence[int]) -> tuple[int, ...]:
        """A split has a count for each chunk, and chunk I runs on stage I mod PP."""
        return tuple(sum(split[stage :: self.pp]) for stage in range(min(self.pp, len(split))))

    def as_layout(self) -> dict[str, int]:
        """Its form in stored files and in `status`, where `dp` counts all copies of the weights."""
        return {"tp": self.tp, "pp": self.pp, "dp": self.dp * self.cp}
