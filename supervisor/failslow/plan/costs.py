"""What each part of a step costs, and the step time that follows for a division of work."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from failslow.plan.pipeline import pipeline_ms


@dataclass(frozen=True)
class Costs:
    """Arrays are [stage, replica]. The shards of one stage and replica count as one device."""

    layer_ms: np.ndarray
    """One layer, forward and backward, for one micro-batch."""
    end_ms: np.ndarray
    """The embedding or the loss, for one micro-batch."""
    hop_ms: np.ndarray
    """Passing one micro-batch to or from the next stage. Zero for the last stage."""
    optimizer_ms: np.ndarray
    """The update of one layer."""
    forward_share: float = 1 / 3

    def replica_ms(self, splits: np.ndarray, most: int) -> np.ndarray:
        """Pipeline times for layer splits [split, stage], as [count - 1, split, replica]."""
        work = splits.T[:, :, None] * self.layer_ms[:, None] + self.end_ms[:, None]
        forward = work * self.forward_share + self.hop_ms[:, None]
        backward = work * (1 - self.forward_share)
        backward[1:] += self.hop_ms[:-1, None]
        stages = len(work)
        times = pipeline_ms(forward.reshape(stages, -1), backward.reshape(stages, -1), most)
        return times.reshape(most, len(splits), -1)

    def update_ms(self, splits: np.ndarray) -> np.ndarray:
        """The slowest optimizer step under each split. All ranks start it together."""
        return (splits * self.optimizer_ms.max(axis=1)).max(axis=1)

    def step_ms(self, layers: Sequence[int], micro_batches: Sequence[int]) -> float:
        split, counts = np.array([layers]), np.array(micro_batches)
        times = self.replica_ms(split, int(counts.max()))[counts - 1, 0, np.arange(len(counts))]
        return float(times.max() + self.update_ms(split)[0])


@dataclass(frozen=True)
class Limits:
    """The most that memory allows. Any plan within both limits fits."""

    layers: np.ndarray
    """For each stage."""
    micro_batches: np.ndarray
    """For each replica."""

    def allow(self, layers: Sequence[int], micro_batches: Sequence[int]) -> bool:
        return bool((self.layers >= layers).all() and (self.micro_batches >= micro_batches).all())
