"""A device's cost: how long it takes for one layer and one micro-batch."""

from typing import NamedTuple

import numpy as np

from failslow.measure.layer_parts import ATTENTION, EXPERTS, PartWeights, is_hybrid, part_ms
from failslow.measure.stats import places_of, share_of
from failslow.measure.step import Step
from failslow.topology.layout import Topology


class Cost(NamedTuple):
    ms: np.ndarray
    """For each row. NaN where it was not measured."""
    in_layers: bool
    """It is of the layers alone, and compares across stages and splits."""
    weighted: bool = False
    """The layers differ, and it is for a part of weight 1."""


def device_cost(
    step: Step,
    rows: np.ndarray,
    topology: Topology,
    per_token: bool = False,
    weights: PartWeights | None = None,
) -> Cost:
    """From RANK_ROW records of this step.

    `per_token` also takes out how much data there was, so that steps of any size compare.
    """
    timed = rows["layer_ms"] > 0
    in_layers = bool(timed.any() and (timed | ~(rows["compute_ms"] > 0)).all())
    split = step.plan.layers
    ms = weights.cost_ms(split, rows) if weights and in_layers else None
    weighted = ms is not None
    if ms is None:
        # Layers that differ, by amounts that are not known, blur a cost as the loss does.
        in_layers &= not is_hybrid(rows) and not (weights and weights.held(split) is not None)
        ms = rows["layer_ms" if in_layers else "compute_ms"]
        if (rows["expert_mlp_ms"] > 0).any():
            parts = part_ms(rows)
            ms = parts[:, ATTENTION] if in_layers else ms - parts[:, EXPERTS]
        ms = ms / share_of(topology.layers_by_stage(split), places_of(topology, rows["rank"])[0])
    ms = ms / amount_of_data(step, rows, topology, per_token)
    return Cost(np.where((ms > 0) & (ms < np.inf), ms, np.nan), in_layers, weighted)


def amount_of_data(step: Step, rows: np.ndarray, topology: Topology, per_token: bool) -> np.ndarray:
    """Each row's micro-batches or, with `per_token`, the finest measure that is known."""
    if per_token and (rows["tokens"] > 0).all():
        return rows["tokens"].astype(float)
    if per_token and not step.plan.micro_batches:
        return np.full(len(rows), float(step.batch_size or 1))
    return share_of(step.plan.micro_batches, places_of(topology, rows["rank"])[1])


def own_ms(rows: np.ndarray) -> np.ndarray:
    """All of a rank's time in a step but its waiting."""
    outside = ("host_ms", "data_ms", "optimizer_ms")
    return rows["compute_ms"] + sum(np.nan_to_num(rows[name], posinf=0.0) for name in outside)


def work_from_waits(step: Step, rows: np.ndarray) -> np.ndarray:
    """For a script with no hooks: what a rank does not spend blocked on others is its work."""
    rows = rows[rows["wait_ms"] < step.time_ms]
    rows["compute_ms"] = step.time_ms - rows["wait_ms"]
    return rows
