"""How a step's work is divided among the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """A division of work. An empty field is unknown, or is the default."""

    layers: tuple[int, ...] = ()
    """The split: transformer layers in each model chunk, in the model's order."""
    micro_batches: tuple[int, ...] = ()
    """Micro-batches that each replica runs in a step."""
    placement: tuple[int, ...] = ()
    """The slot that runs each rank, where slot = node rank × ranks per node + local rank.

    Empty means that rank N runs in slot N.
    """

    def slot_of(self, rank: int) -> int:
        return self.placement[rank] if self.placement else rank

    def rank_in(self, slot: int) -> int:
        return self.placement.index(slot) if self.placement else slot


def even_split(total: int, parts: int) -> tuple[int, ...]:
    """Earlier parts take the remainder, as the last stage also computes the loss."""
    share, extra = divmod(total, parts)
    return tuple(share + (index < extra) for index in range(parts))
