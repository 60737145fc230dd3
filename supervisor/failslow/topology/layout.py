"""How a job's ranks are arranged, and how work is divided among them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """Megatron's default rank order: tensor index fastest, then replica, then stage.

    The `*_of` methods also take numpy arrays of ranks.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def world_size(self) -> int:
        return self.tp * self.pp * self.dp

    def stage_of(self, rank: int) -> int:
        return rank // (self.tp * self.dp)

    def replica_of(self, rank: int) -> int:
        return rank // self.tp % self.dp

    def shard_of(self, rank: int) -> int:
        return rank % self.tp

    def rank_at(self, stage: int, replica: int, shard: int = 0) -> int:
        return (stage * self.dp + replica) * self.tp + shard
