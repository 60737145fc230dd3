"""Robust statistics over groups of ranks."""

from typing import Any

import numpy as np

from failslow.topology.layout import Topology
from failslow.topology.split import Plan

# A normal distribution's standard deviation over its median absolute deviation.
MAD_TO_SIGMA = 1.4826


def low_median(values: np.ndarray) -> float:
    """The lower of the two middle values, which stays healthy while up to half are slow."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])


def group_low_median(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, the low median of its group and the size of that group."""
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    ordered = values[np.lexsort((values, group))]
    middles = np.cumsum(sizes) - sizes + (sizes - 1) // 2
    return ordered[middles][group], sizes[group]


def places_of(topology: Topology, ranks: Any) -> tuple[np.ndarray, ...]:
    """The stages, replicas and shards of an array of ranks."""
    ranks = np.ascontiguousarray(ranks)
    places = (topology.stage_of(ranks), topology.replica_of(ranks), topology.shard_of(ranks))
    return tuple(np.asarray(place) for place in places)


def slots_of(plan: Plan, ranks: np.ndarray) -> np.ndarray:
    return np.asarray(plan.placement)[ranks] if plan.placement else ranks.astype(np.int64)


def ranks_by_slot(plan: Plan, slots: list[int]) -> dict[int, int]:
    """The rank that each of these slots runs. Slots that have left the job are left out."""
    if not plan.placement:
        return {slot: slot for slot in slots}
    wanted = set(slots)
    return {slot: rank for rank, slot in enumerate(plan.placement) if slot in wanted}


def share_of(parts: tuple[int, ...], index: np.ndarray) -> np.ndarray:
    """Each index's layers or micro-batches; ones where the plan does not say."""
    if len(parts) <= index.max(initial=0):
        return np.ones(len(index))
    return np.asarray(parts, float).clip(1)[index]
