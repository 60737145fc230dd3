"""Choose the split of the layers that a job is first built at, and the one that it trains at."""

import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from failslow.config.sources import flag
from failslow.errors import UserError
from megatron_patches.training.features import Features


class Splits(NamedTuple):
    total: int
    """The model's count of layers."""
    own: tuple[int, ...] = ()
    """The script's own. Empty with one stage."""
    wanted: tuple[int, ...] = ()
    """That to train at."""
    first: tuple[int, ...] = ()
    """That to build and load at, if it is not the script's own."""
    arguments: Callable[[Sequence[int]], dict[str, Any]] = lambda _: {}
    """Those that give the trainer a split."""

    def following(
        self,
        planned: tuple[int, ...],
        features: Features,
        from_memory: bool,
        tied_to: tuple[int, ...],
    ) -> "Splits":
        """`tied_to` is the only split at which the checkpoint to load can be read, if any."""
        own = wanted = self.own
        # A saved plan may date from other arguments. Only a script's own split has empty chunks.
        fitting = (len(planned), sum(planned)) == (len(own), self.total)
        if fitting and features.can("repartition") and (all(planned) or not all(own)):
            wanted = planned
        first = tied_to or (own if features.tied_checkpoints and not from_memory else wanted)
        return self._replace(wanted=wanted, first=() if first == own else first)

    def advice(self, layers: Sequence[int]) -> str:
        given = self.arguments(layers).items()
        return " ".join(f"{flag(name)} {shlex.quote(str(v))}" for name, v in given)

    def cannot_leave(self, layers: Sequence[int], why: str) -> UserError:
        """For a checkpoint that is tied to a split other than the script's own."""
        return UserError(
            f"The checkpoint loads only with the layers {list(layers)}, and this job cannot go "
            f"from there to its own: {why}. Give the script {self.advice(layers)} in place of its "
            "own split."
        )
