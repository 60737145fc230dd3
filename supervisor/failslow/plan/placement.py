"""Moves ranks among slots so that a slow link carries as little as it can."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from failslow.plan.links import Pair
from failslow.plan.model import slots_of
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

MAX_SWAPS = 8
MAX_PARTNERS = 48

Swap = list[Pair]
"""Pairs of slots that exchange their ranks."""


@dataclass(frozen=True)
class Reassignment:
    plan: Plan
    load_share: float
    """What the slow links carry, as a share of what they carried before."""


def best_placement(
    topology: Topology,
    ranks_per_node: int,
    plan: Plan,
    links: Sequence[Sequence[int]],
    volume: Mapping[Pair, float],
    needs: tuple[np.ndarray, np.ndarray],
) -> Reassignment | None:
    """Swaps whole nodes, whole groups of shards or a group's members, while the load falls.

    `links` holds the slots at each slow link's ends, `volume` the bytes between ranks, and `needs`
    each rank's memory use and each slot's capacity.
    """
    search = _Search(topology, ranks_per_node, plan, links, volume)
    used, capacity = needs
    before = best = search.load()
    if not before:
        return None
    for _ in range(MAX_SWAPS):
        allowed = []
        for swap in search.swaps():
            moved = [slot for pair in swap for slot in pair]
            crossing = search.between_nodes(moved)
            search.apply(swap)
            if not any(used[search.rank_in[slot]] > capacity[slot] for slot in moved):
                added = search.between_nodes(moved) - crossing
                allowed.append((search.load(), added, len(swap), swap))
            search.apply(swap)
        if not allowed or min(allowed)[0] >= best * (1 - 1e-9):
            break
        best, _, _, swap = min(allowed)
        search.apply(swap)
    if best == before:
        return None
    default = search.slot_of == list(range(topology.world_size))
    placement = () if default else tuple(search.slot_of)
    return Reassignment(replace(plan, placement=placement), best / before)


class _Search:
    def __init__(
        self,
        topology: Topology,
        ranks_per_node: int,
        plan: Plan,
        links: Sequence[Sequence[int]],
        volume: Mapping[Pair, float],
    ) -> None:
        self.topology, self.per_node = topology, ranks_per_node
        self.slot_of: list[int] = slots_of(plan, topology).tolist()
        self.rank_in: list[int] = np.argsort(self.slot_of).tolist()
        self.peers: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for (a, b), size in volume.items():
            self.peers[a].append((b, size))
            self.peers[b].append((a, size))
        self.ends = sorted({slot for link in links for slot in link})
        self.slot_pairs = {(a, b) for link in links for a in link for b in link if a != b}
        nodes = {(a // ranks_per_node, b // ranks_per_node) for a, b in self.slot_pairs}
        self.node_pairs = {(a, b) for a, b in nodes if a != b}
        self.watched = sorted(
            {*self.ends, *(slot for node, _ in self.node_pairs for slot in self._slots_on(node))}
        )

    def load(self) -> float:
        """Bytes between the ends, plus bytes between their nodes, which may share the fault."""
        total = 0.0
        for slot in self.watched:
            for peer, size in self.peers[self.rank_in[slot]]:
                other = self.slot_of[peer]
                nodes = (slot // self.per_node, other // self.per_node)
                total += size * (((slot, other) in self.slot_pairs) + (nodes in self.node_pairs))
        return total

    def between_nodes(self, slots: Sequence[int]) -> float:
        """Bytes that leave these slots' nodes, where links are slower than inside one."""
        return sum(
            size
            for slot in slots
            for peer, size in self.peers[self.rank_in[slot]]
            if self.slot_of[peer] // self.per_node != slot // self.per_node
        )

    def apply(self, swap: Swap) -> None:
        """Applying a swap twice undoes it."""
        for a, b in swap:
            self.rank_in[a], self.rank_in[b] = self.rank_in[b], self.rank_in[a]
            self.slot_of[self.rank_in[a]], self.slot_of[self.rank_in[b]] = a, b

    def swaps(self) -> Iterator[Swap]:
        shards, size = self.topology.shards, self.topology.world_size
        for group in sorted({self.rank_in[slot] // shards for slot in self.watched}):
            here = self.slot_of[group * shards : (group + 1) * shards]
            yield from ([pair] for pair in combinations(here, 2) if self._node_count(pair) == 1)
            for other in _partners(group, size // shards):
                there = self.slot_of[other * shards : (other + 1) * shards]
                if self._node_count(here) == self._node_count(there):
                    yield list(zip(here, there, strict=True))
        if self.per_node % shards == 0 and self.per_node > shards:
            for node in sorted(
                {node for node, _ in self.node_pairs if node < size // self.per_node}
            ):
                for other in _partners(node, size // self.per_node):
                    yield list(zip(self._slots_on(node), self._slots_on(other), strict=True))

    def _slots_on(self, node: int) -> range:
        return range(
            node * self.per_node, min((node + 1) * self.per_node, self.topology.world_size)
        )

    def _node_count(self, slots: Sequence[int]) -> int:
        return len({slot // self.per_node for slot in slots})


def _partners(index: int, count: int) -> list[int]:
    """All the others, or in a large job the nearest and a spread of the rest."""
    half = MAX_PARTNERS // 2
    near = range(max(index - half // 2, 0), min(index + half // 2, count))
    return sorted({*near, *range(0, count, max(count // half, 1))} - {index})
