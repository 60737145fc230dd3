"""How long each rank takes for the same work, against the typical rank."""

import numpy as np

from failslow.measure.cost import device_cost, work_from_waits
from failslow.measure.layer_parts import is_hybrid
from failslow.measure.stats import group_low_median, low_median, places_of
from failslow.measure.step import Step
from failslow.topology.layout import Topology

_MIN_PEERS = 3


def rank_slowness(step: Step, topology: Topology) -> tuple[np.ndarray, np.ndarray]:
    """The ranks that were measured in this step, and a ratio for each: 1 is typical."""
    if step.ranks is None:
        return np.zeros(0, int), np.zeros(0)
    rows = step.ranks[(step.ranks["rank"] >= 0) & (step.ranks["rank"] < topology.world_size)]
    if (rows["layer_ms"] > 0).any():
        rows = rows[rows["layer_ms"] > 0]
    elif not ((rows["compute_ms"] > 0).any() or step.plan.layers) and (rows["wait_ms"] > 0).any():
        rows = work_from_waits(step, rows)
    cost_ms, in_layers, _ = device_cost(step, rows, topology)
    ranks, cost_ms = rows["rank"][cost_ms > 0], cost_ms[cost_ms > 0]
    if not len(ranks):
        return ranks, cost_ms
    if in_layers or (topology.dp * topology.cp < _MIN_PEERS and not is_hybrid(rows)):
        return ranks, cost_ms / low_median(cost_ms)
    # With the embedding, the loss or other kinds of layer, only a stage's own ranks are alike.
    return ranks, cost_ms / group_low_median(cost_ms, places_of(topology, ranks)[0])[0]
