"""How far a rank holds its peers up by time in the script's own code, outside every timed span."""

import math

import numpy as np

from failslow.measure.stats import group_low_median, low_median

_REMEMBERED = 5
FIELDS = (
    ("usual_host", "<f4"),
    ("host_delays", "<f4", _REMEMBERED),
    ("host_costs", "<f4", _REMEMBERED),
)
"""What is kept in each device's record."""
# The host is blamed where it makes up this share of a slow rank's excess.
_BLAMED_SHARE = 0.5


def added_cost(
    rows: np.ndarray,
    state: np.ndarray,
    learning: np.ndarray,
    stages: np.ndarray,
    shards: np.ndarray,
) -> np.ndarray:
    """The logarithm of how much longer each rank's work takes because of its host."""
    host, wait = (np.nan_to_num(rows[name], posinf=0.0) for name in ("host_ms", "wait_ms"))
    compute = rows["compute_ms"]
    # Trainers load batches on the first tensor shard, and log on the last stage.
    peers, _ = group_low_median(host, stages * (shards.max() + 1) + shards)
    state["usual_host"][learning] = host[learning]
    # Some kernels run outside the spans too, and a slow GPU stretches those like the others.
    typical, sizes = group_low_median(compute, stages)
    usual = np.minimum(peers, state["usual_host"]) * np.maximum(1, compute / typical)
    # A wait that no hook sees looks like host time, but then nobody waits for this rank.
    peers_wait = -np.where(sizes > 1, group_low_median(-wait, stages)[0], low_median(-wait))
    delay = np.minimum(host - usual, peers_wait - wait).clip(0)
    cost = np.log1p(delay / (compute + usual))
    for name, latest in (("host_delays", delay), ("host_costs", cost)):
        state[name][:, :-1] = state[name][:, 1:]
        state[name][:, -1] = latest
    return cost


def delay_ms(record: np.void, factor: float) -> float:
    """Its host's recent delay, or 0 unless that is why a device is `factor` times as slow."""
    blamed = np.median(record["host_costs"]) > _BLAMED_SHARE * math.log(factor)
    return float(np.median(record["host_delays"])) if blamed else 0.0
