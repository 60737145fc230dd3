"""The obvious baseline for the planner: split work in proportion to speed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from failslow.topology.layout import Topology
from failslow.topology.split import Plan


def proportional_split(total: int, speeds: Sequence[float]) -> tuple[int, ...]:
    """Largest remainders, with at least one for each part."""
    shares = total * np.array(speeds) / sum(speeds)
    counts = np.maximum(np.floor(shares), 1).astype(int)
    while counts.sum() < total:
        counts[(shares - counts).argmax()] += 1
    while counts.sum() > total:
        counts[np.where(counts > 1, shares - counts, np.inf).argmin()] -= 1
    return tuple(counts.tolist())


def proportional_plan(topology: Topology, plan: Plan, slowdowns: Mapping[int, float]) -> Plan:
    """`slowdowns` maps ranks to factors. Micro-batches move if there are replicas, else layers."""
    factors = np.array([slowdowns.get(rank, 1.0) for rank in range(topology.world_size)])
    groups = factors.reshape(topology.pp, topology.dp, topology.tp).max(axis=2)
    if topology.dp > 1:
        counts = proportional_split(sum(plan.micro_batches), 1 / groups.max(axis=0))
        return replace(plan, micro_batches=counts)
    return replace(plan, layers=proportional_split(sum(plan.layers), 1 / groups[:, 0]))
