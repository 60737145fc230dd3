"""What communication costs, and which ranks exchange how much, from a step's traffic rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from failslow.measure.step import Clock, Step
from failslow.topology.layout import Topology

Pair = tuple[int, int]

# Stand-ins for bytes where traffic is not measured. Only their order matters.
ASSUMED_PIPELINE_BYTES, ASSUMED_GRADIENT_BYTES = 1.0, 20.0


@dataclass(frozen=True)
class LinkCosts:
    """Transfer times without the waiting for late peers. Arrays are [stage, replica]."""

    hop_ms: np.ndarray
    """One micro-batch, to or from the next stage."""
    tensor_ms: np.ndarray
    """Collectives among the shards, for one layer and micro-batch."""
    gradient_ms: float
    """The slowest stage's gradient reduction."""


class Traffic:
    """One step's traffic rows, reduced only when a plan is needed, and then only once."""

    def __init__(self, topology: Topology, step: Step) -> None:
        self._topology, self._step = topology, step

    @cached_property
    def transfers(self) -> tuple[np.ndarray, np.ndarray, float]:
        return _transfers(self._topology, self._step)

    @cached_property
    def volume(self) -> dict[Pair, float]:
        return exchanges(self._topology, self._step)


def link_costs(recent: Sequence[Traffic], passes: np.ndarray) -> LinkCosts:
    """The median over some steps, in which each group ran `passes` layers × micro-batches."""
    if not recent:
        return LinkCosts(np.zeros(passes.shape), np.zeros(passes.shape), 0.0)
    hops, tensors, gradients = zip(*(traffic.transfers for traffic in recent), strict=True)
    tensor_ms = np.median(tensors, axis=0) / np.maximum(passes, 1)
    return LinkCosts(np.median(hops, axis=0), tensor_ms, float(np.median(gradients)))


def _transfers(topology: Topology, step: Step) -> tuple[np.ndarray, np.ndarray, float]:
    assert step.traffic is not None
    rows = step.traffic
    rows = rows[(rows["clock"] != Clock.ENQUEUE) & (rows["total_ms"] >= 0)]
    rows = rows[(rows["rank"] >= 0) & (rows["rank"] < topology.world_size)]
    hop = np.full(topology.pp * topology.dp, np.inf)
    tensor = np.zeros(topology.world_size)
    gradient = 0.0

    sends = rows[(rows["peer"] >= 0) & (rows["quickest_ms"] >= 0)]
    here, there = sends["rank"] // topology.shards, _peers(step, sends) // topology.shards
    adjacent = (there >= 0) & (np.abs(here - there) == topology.dp)
    np.minimum.at(hop, np.minimum(here, there)[adjacent], sends["quickest_ms"][adjacent])
    hop[np.isinf(hop)] = 0

    # The member that spent least in a collective waited for nobody.
    collectives = rows[rows["peer"] < 0]
    names, index = np.unique(collectives["communicator"], return_inverse=True)
    least = np.full(len(names), np.inf)
    np.minimum.at(least, index, collectives["total_ms"])
    for name, ms in zip(names.tolist(), least.tolist(), strict=True):
        communicator = step.communicators.get(name)
        if communicator and communicator.kind == "tp":
            tensor[communicator.ranks[0]] += ms
        elif communicator and communicator.kind == "dp":
            gradient = max(gradient, ms)
    shape = (topology.pp, topology.dp)
    # Groups that share no rank run side by side.
    return hop.reshape(shape), tensor.reshape(*shape, -1).max(axis=2), gradient


def _peers(step: Step, rows: np.ndarray) -> np.ndarray:
    """The global rank at the other end of each send or receive; -1 where it is not known."""
    members = {name: communicator.ranks for name, communicator in step.communicators.items()}
    pairs = zip(rows["communicator"].tolist(), rows["peer"].tolist(), strict=True)
    return np.array(
        [members[name][peer] if peer < len(members.get(name, ())) else -1 for name, peer in pairs],
        int,
    )


def exchanges(topology: Topology, step: Step | None) -> dict[Pair, float]:
    """Bytes between pairs of ranks of different stages or replicas, lower rank first.

    A collective is taken to run as a ring in its communicator's order.
    """
    volume: dict[Pair, float] = defaultdict(float)

    def add(a: int, b: int, size: float) -> None:
        if (
            a // topology.shards != b // topology.shards
            and min(a, b) >= 0
            and max(a, b) < topology.world_size
        ):
            volume[min(a, b), max(a, b)] += size

    def add_ring(ranks: Sequence[int], size: float) -> None:
        for a, b in zip(ranks, (*ranks[1:], *ranks[:1]), strict=True):
            add(a, b, size * 2 * (len(ranks) - 1) / len(ranks))

    if step is not None and step.traffic is not None:
        rows = step.traffic
        # Several clocks may describe the same calls, and both ends report them.
        largest: dict[tuple[int, int, int], float] = defaultdict(float)
        sends, collectives = rows[rows["peer"] >= 0], rows[rows["peer"] < 0]
        for (name, rank, size), peer in zip(
            sends[["communicator", "rank", "bytes"]].tolist(),
            _peers(step, sends).tolist(),
            strict=True,
        ):
            key = (name, min(rank, peer), max(rank, peer))
            largest[key] = max(largest[key], size)
        for (_, a, b), size in largest.items():
            add(a, b, size)
        reduced: dict[int, float] = defaultdict(float)
        for name, size in collectives[["communicator", "bytes"]].tolist():
            reduced[name] = max(reduced[name], size)
        for name, size in reduced.items():
            if name in step.communicators:
                add_ring(step.communicators[name].ranks, size)
    if not any(volume.values()):
        per_stage = topology.shards * topology.dp
        for rank in range(topology.world_size):
            add(rank, rank + per_stage, ASSUMED_PIPELINE_BYTES)
            if rank % per_stage < topology.tp:
                add_ring(range(rank, rank + per_stage, topology.tp), ASSUMED_GRADIENT_BYTES)
    return dict(volume)
