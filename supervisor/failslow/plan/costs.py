"""What each part of a step costs, and the step time that follows for a division of work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from failslow.plan.interleaved import Schedule, interleaved_ms, passes_for
from failslow.plan.pipeline import STEADY_AFTER, pipeline_ms
from failslow.topology.split import ShiftLimits


def by_stage(values: np.ndarray, stages: int) -> np.ndarray:
    """Sums [split, chunk] to [split, stage]."""
    return values.reshape(len(values), values.shape[1] // stages, stages).sum(axis=1)


def by_chunk(of_layers: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """Sums a value of each layer to [split, chunk]."""
    before = np.concatenate([[0], np.cumsum(of_layers)])
    return np.diff(before[np.cumsum(splits, axis=1)], axis=1, prepend=0)


@dataclass(frozen=True)
class Costs:
    """Arrays are [stage, replica]. The shards of one stage and replica count as one device."""

    layer_ms: np.ndarray
    """A layer of weight 1, forward and backward, for one micro-batch."""
    end_ms: np.ndarray
    """The embedding or the loss, for one micro-batch."""
    hop_ms: np.ndarray
    """Passing one micro-batch to or from the next stage. Zero for the last stage."""
    optimizer_ms: np.ndarray
    """The update of one layer."""
    forward_share: float = 1 / 3
    layer_weights: np.ndarray | None = None
    """Of each of the model's layers, where they are not all 1."""
    chunks: int = 1
    """On each stage."""
    shift_limits: ShiftLimits = field(default_factory=ShiftLimits)

    @property
    def stages(self) -> int:
        return len(self.layer_ms)

    def loads(self, splits: np.ndarray) -> np.ndarray:
        """The weight of each chunk's layers, as [split, chunk]."""
        return splits if self.layer_weights is None else by_chunk(self.layer_weights, splits)

    def chunk_end_ms(self) -> np.ndarray:
        """`end_ms` as [chunk, replica]: the embedding is in the first, and the loss in the last."""
        if self.chunks == 1:
            return self.end_ms
        ends = np.tile(self.end_ms / self.chunks, (self.chunks, 1))
        ends[:: self.stages] = ends[self.stages - 1 :: self.stages] = 0
        ends[0], ends[-1] = self.end_ms[0], self.end_ms[-1]
        return ends

    def replica_ms(self, splits: np.ndarray, most: int) -> np.ndarray:
        """Pipeline times for layer splits [split, chunk], as [count - 1, split, replica]."""
        layer_ms, hop_ms = (
            np.tile(each, (self.chunks, 1)) for each in (self.layer_ms, self.hop_ms)
        )
        if self._interleaved:
            # The way round to the first stage is taken to be like the other hops.
            hop_ms[self.stages - 1 : -1 : self.stages] = self.hop_ms[:-1].mean(axis=0)
        work = self.loads(splits).T[:, :, None] * layer_ms[:, None] + self.chunk_end_ms()[:, None]
        forward = work * self.forward_share + hop_ms[:, None]
        backward = work * (1 - self.forward_share)
        backward[1:] += hop_ms[:-1, None]
        forward, backward = forward.reshape(len(work), -1), backward.reshape(len(work), -1)
        if self._interleaved:
            times = interleaved_ms(self._schedule, forward, backward, most)
        else:
            times = pipeline_ms(forward, backward, most)
        return times.reshape(most, len(splits), -1)

    def effort(self, most: int) -> int:
        """The passes that `replica_ms` follows for each split and replica."""
        if self._interleaved:
            return passes_for(self._schedule, most)
        return self.stages * min(most, STEADY_AFTER * self.stages)

    def update_ms(self, splits: np.ndarray) -> np.ndarray:
        """The slowest optimizer step under each split. All ranks start it together."""
        return (by_stage(splits, self.stages) * self.optimizer_ms.max(axis=1)).max(axis=1)

    def step_ms(self, layers: Sequence[int], micro_batches: Sequence[int]) -> float:
        split, counts = np.array([layers]), np.array(micro_batches[:: self.shift_limits.together])
        times = self.by_expert_group().replica_ms(split, int(counts.max()))
        return float(times[counts - 1, 0, np.arange(len(counts))].max() + self.update_ms(split)[0])

    def busy_ms(self, layers: Sequence[int], micro_batches: Sequence[int]) -> np.ndarray:
        """The time that each device computes in a step."""
        loads = by_stage(self.loads(np.array([layers])), self.stages).T
        return (loads * self.layer_ms + self.end_ms) * np.array(micro_batches)

    def merged(self, merge: Callable[[np.ndarray], np.ndarray]) -> "Costs":
        """With fewer replicas, which `merge` makes of each array."""
        names = ("layer_ms", "end_ms", "hop_ms", "optimizer_ms")
        arrays: dict[str, Any] = {name: merge(getattr(self, name)) for name in names}
        return replace(self, **arrays)

    def by_expert_group(self) -> "Costs":
        """Replicas that share experts meet in every layer, and so run as one, at the slowest."""
        together = self.shift_limits.together
        if together == 1:
            return self
        merged = self.merged(lambda ms: ms.reshape(self.stages, -1, together).max(axis=2))
        return replace(merged, shift_limits=replace(self.shift_limits, together=1))

    @property
    def _interleaved(self) -> bool:
        return self.chunks > 1 and self.stages > 1

    @property
    def _schedule(self) -> Schedule:
        return Schedule(self.stages, self.chunks, max(self.shift_limits.group, self.stages))


@dataclass(frozen=True)
class Limits:
    """The most that memory allows. Any plan within all of the limits fits."""

    layers: np.ndarray
    """For each stage."""
    micro_batches: np.ndarray
    """For each replica."""
    fit: Callable[[np.ndarray], np.ndarray] | None = None
    """Which splits fit, where it also matters which layers a stage has, and in which chunks."""

    def admit(self, splits: np.ndarray) -> np.ndarray:
        """Those of [split, chunk] that fit."""
        splits = splits[(by_stage(splits, len(self.layers)) <= self.layers).all(axis=1)]
        return splits[self.fit(splits)] if self.fit and len(splits) else splits

    def allow(self, layers: Sequence[int], micro_batches: Sequence[int]) -> bool:
        fits = len(self.admit(np.array([layers])))
        return bool(fits and (self.micro_batches >= micro_batches).all())
