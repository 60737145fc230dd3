"""What one of the detector's watches currently believes."""

from collections.abc import Iterable
from dataclasses import dataclass

from failslow.measure.step import Cause

MAX_NAMED = 8


@dataclass(frozen=True)
class Finding:
    cause: Cause
    first_step: int
    ranks: tuple[int, ...] = ()
    evidence: tuple[str, ...] = ()
    avoidable: float = 0.0
    """The estimated share of a step that it costs, for when no healthy step shows that."""


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', 'ranks 1 and 2', or the first few and a count."""
    names = [str(rank) for rank in ranks]
    if len(names) == 1:
        return f"rank {names[0]}"
    if len(names) > MAX_NAMED:
        names[MAX_NAMED:] = [f"{len(names) - MAX_NAMED} more"]
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"
