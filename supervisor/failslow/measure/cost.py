"""A device's cost: how long it takes for one layer and one micro-batch."""

from typing import NamedTuple

import numpy as np

from failslow.measure.stats import places_of, share_of
from failslow.measure.step import Step
from failslow.topology.layout import Topology

MLP_COLUMNS = ("dense_mlp_ms", "expert_mlp_ms")


class Cost(NamedTuple):
    ms: np.ndarray
    """For each row. NaN where it was not measured."""
    in_layers: bool
    """Layers were timed on their own. Otherwise the embedding and the loss are in it too."""
    without_mlp: bool = False
    """The model has experts, so only the part that is the same in every layer counts."""


def device_cost(step: Step, rows: np.ndarray, topology: Topology, per_token: bool = False) -> Cost:
    """From RANK_ROW records of this step.

    `per_token` also takes out how much data there was, so that steps of any size compare.
    """
    timed = rows["layer_ms"] > 0
    in_layers = bool(timed.any() and (timed | ~(rows["compute_ms"] > 0)).all())
    stages = places_of(topology, rows["rank"])[0]
    work = share_of(topology.layers_by_stage(step.plan.layers), stages)
    work *= amount_of_data(step, rows, topology, per_token)
    without_mlp = in_layers and any((rows[name] > 0).any() for name in MLP_COLUMNS)
    ms = outside_mlps_ms(rows) if without_mlp else rows["layer_ms" if in_layers else "compute_ms"]
    ms = ms / work
    return Cost(np.where((ms > 0) & (ms < np.inf), ms, np.nan), in_layers, without_mlp)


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


def outside_mlps_ms(rows: np.ndarray) -> np.ndarray:
    """Experts take as long as the router makes them, and a dense MLP is not in every layer."""
    return rows["layer_ms"] - sum(np.nan_to_num(rows[name], posinf=0.0) for name in MLP_COLUMNS)


def work_from_waits(step: Step, rows: np.ndarray) -> np.ndarray:
    """For a script with no hooks: what a rank does not spend blocked on others is its work."""
    rows = rows[rows["wait_ms"] < step.time_ms]
    rows["compute_ms"] = step.time_ms - rows["wait_ms"]
    return rows
