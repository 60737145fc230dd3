"""Adds the rest of a rank's own time to the cost of its passes: its host, loader and optimizer."""

import math
import statistics
from collections import deque

import numpy as np

from failslow.measure.cost import amount_of_data
from failslow.measure.stats import group_low_median, low_median, places_of
from failslow.measure.step import Step
from failslow.topology.layout import Topology

_REMEMBERED = 5
FIELDS = (
    ("usual_host", "<f4"),
    ("usual_data", "<f4"),
    # NaN from a change of the device's layers until it is measured again.
    ("usual_optimizer", "<f4"),
    ("host_delays", "<f4", _REMEMBERED),
    ("host_costs", "<f4", _REMEMBERED),
)
"""What is kept in each device's record."""
# The host is blamed where it makes up this share of a slow rank's excess.
_BLAMED_SHARE = 0.5
# A slow GPU also stretches kernels outside the passes, by at most this many times what those lose.
_MAX_STRETCH = 3


class OwnTime:
    """A cost is that of the passes, plus the job's usual time outside them, plus a rank's delays.

    The usual time is one number for each unit of work, and the same for all devices. So it makes
    noise in short passes as small as it is in a step, and costs still compare across plans.
    """

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._usual: deque[float] = deque(maxlen=15)

    def cost_ms(
        self,
        step: Step,
        rows: np.ndarray,
        passes_ms: np.ndarray,
        state: np.ndarray,
        learning: np.ndarray,
    ) -> np.ndarray:
        """`passes_ms` is each row's cost in its passes, and `state` its device's record."""
        host, data, optimizer, wait = (
            np.nan_to_num(rows[name], posinf=0.0).clip(0)
            for name in ("host_ms", "data_ms", "optimizer_ms", "wait_ms")
        )
        work = rows["compute_ms"] / passes_ms
        if not (host + data + optimizer).any() or not np.isfinite(work).any():
            return passes_ms
        stages, _, shards = places_of(self._topology, rows["rank"])
        # Trainers load batches on the first tensor shard, and log on the last stage.
        alike = stages * self._topology.shards + shards
        amount = amount_of_data(step, rows, self._topology, per_token=True)
        usual_host = group_low_median(_lesser(state["usual_host"], host, learning), alike)[0]
        usual_data = _lesser(state["usual_data"], data / amount, learning)
        usual_data = group_low_median(usual_data, alike)[0] * amount
        # An optimizer may be sharded unevenly, so it is compared only with its own past.
        usual_optimizer = _lesser(state["usual_optimizer"], optimizer, learning)
        usual = usual_host + usual_data + usual_optimizer
        self._usual.append(low_median(usual) / float(work[np.isfinite(work)].mean()))

        # A wait that no hook sees looks like own time, but then nobody waits for this rank.
        peers, sizes = group_low_median(-wait, stages)
        awaited = -np.where(sizes > 1, peers, low_median(-wait)) - wait
        delay = np.minimum(host - usual_host + optimizer - usual_optimizer, awaited).clip(0)
        delay += (data - usual_data).clip(0)

        compute = rows["compute_ms"]
        typical = group_low_median(compute, stages)[0]
        stretch = (compute - typical).clip(0) * np.minimum(usual_host / typical, _MAX_STRETCH)
        by_host = np.minimum(host - usual_host - stretch, awaited).clip(0)
        host_cost = np.log1p(by_host / (compute + usual + stretch))
        for name, latest in (("host_delays", by_host), ("host_costs", host_cost)):
            state[name][:, :-1] = state[name][:, 1:]
            state[name][:, -1] = latest
        return passes_ms + statistics.median_low(self._usual) + delay / work


def _lesser(usual: np.ndarray, now: np.ndarray, learning: np.ndarray) -> np.ndarray:
    """Of a time and its usual value, which is learned in place."""
    np.copyto(usual, now, where=learning | np.isnan(usual))
    return np.minimum(usual, now)


def host_delay_ms(record: np.void, factor: float) -> float:
    """Its host's recent delay, or 0 unless that is why a device is `factor` times as slow."""
    blamed = np.median(record["host_costs"]) > _BLAMED_SHARE * math.log(factor)
    return float(np.median(record["host_delays"])) if blamed else 0.0
