"""Finds slow links where no transfer is timed, by testing the links that the job uses."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise

import numpy as np

from failslow.detect.hardware import Pair, node_of, ring_pairs
from failslow.detect.steptime import StepTimeSlowdown
from failslow.measure.step import Communicator, HardwareResult, Step
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

# Each peer costs a round of the test, and NCCL's buffers for a connection.
MAX_PEERS = 10
# A group with less of the busiest one's bytes only agrees on scalars.
MIN_TRAFFIC_SHARE = 1e-3
REFERENCE_STEP = 5
# Steps that an unexplained slowdown waits for a suspect rank's name, or for a timing window.
PATIENCE = 24
# Steps before a test that checks a finding, and between tests that find nothing.
MIN_GAP, FIRST_GAP, MAX_GAP = 4, 40, 5120


def _layout_groups(topology: Topology) -> list[Communicator]:
    # Gradients are reduced over the context-parallel ranks too.
    copies = topology.dp * topology.cp
    grid = np.arange(topology.world_size).reshape(topology.pp, copies, topology.tp)
    groups = [Communicator(tuple(row), "tp") for row in grid.reshape(-1, topology.tp).tolist()]
    replicas = grid.swapaxes(1, 2).reshape(-1, copies).tolist()
    groups += [Communicator(tuple(row), "dp") for row in replicas]
    return groups + [
        Communicator(tuple(row), "pp") for row in grid.reshape(topology.pp, -1).T.tolist()
    ]


def _busy_groups(step: Step) -> list[tuple[Communicator, bool]]:
    """The busiest first, each with whether its members send to each other one by one."""
    if step.traffic is None or not len(step.traffic):
        return []
    keys, index = np.unique(step.traffic["communicator"], return_inverse=True)
    volume = np.bincount(index, step.traffic["bytes"]) / np.bincount(index)
    sends = np.bincount(index, step.traffic["peer"] >= 0) > 0
    return [
        (step.communicators[int(keys[each])], bool(sends[each]))
        for each in np.argsort(-volume, kind="stable")
        if int(keys[each]) in step.communicators
        and volume[each] >= MIN_TRAFFIC_SHARE * volume.max()
    ]


def _group_pairs(group: Communicator, sends: bool, nodes: Sequence[int]) -> Iterator[Sequence[int]]:
    if group.kind == "pp":
        yield from pairwise(group.ranks)
        return
    yield from ring_pairs(group.ranks)
    # NCCL spreads a collective over the network cards of all the members on a node.
    by_node = defaultdict(list)
    for rank in group.ranks:
        by_node[nodes[rank]].append(rank)
    for here, there in pairwise(by_node.values()):
        yield from zip(here, there, strict=False)
    # Experts exchange tokens all to all.
    if sends and len(group.ranks) <= MAX_PEERS:
        yield from combinations(group.ranks, 2)


def used_pairs(topology: Topology, step: Step, ranks_per_node: int | None) -> tuple[Pair, ...]:
    """The links of the communicators that the probe saw in this step, or else of the layout."""
    groups = _busy_groups(step) or [(group, False) for group in _layout_groups(topology)]
    nodes = [node_of(rank, step.plan, ranks_per_node) for rank in range(topology.world_size)]
    pairs: set[Pair] = set()
    peers: Counter[int] = Counter()
    for group, sends in groups:
        for ends in _group_pairs(group, sends, nodes):
            pair = (min(ends), max(ends))
            if pair not in pairs and max(peers[rank] for rank in pair) < MAX_PEERS:
                pairs.add(pair)
                peers.update(pair)
    return tuple(sorted(pairs))


def _lacks_peers(pairs: Sequence[Pair], plan: Plan, ranks_per_node: int | None) -> bool:
    """Whether one fault can slow most links of a kind: a rank's in a node, a node's outside."""
    inner, outer = list[Pair](), list[Pair]()
    for pair in pairs:
        first, second = (node_of(rank, plan, ranks_per_node) for rank in pair)
        if first == second:
            inner.append(pair)
        else:
            outer.append((first, second))
    return any(
        2 * count > len(links)
        for links in (inner, outer)
        for count in Counter(end for link in links for end in link).values()
    )


class LinkTestSchedule:
    """Says when to test all links, and keeps their healthy times, by device id."""

    def __init__(self, topology: Topology, ranks_per_node: int | None) -> None:
        self._topology, self._ranks_per_node = topology, ranks_per_node
        self._healthy_ms: dict[frozenset[int], float] = {}
        self._referenced: set[tuple[int, ...]] = set()
        self._ever_timed = self._peers_doubted = self._for_reference = self._due = False
        self._healthy_for = self._unexplained_for = 0
        self._since_test = self._gap = 0
        self._slowdown: StepTimeSlowdown | None = None
        self._tested_in: StepTimeSlowdown | None = None
        self._found_once: set[Pair] = set()

    def add(
        self, timed: bool, healthy: bool, unexplained: StepTimeSlowdown | None, suspects: bool
    ) -> None:
        """Count a step. `suspects` says that some rank may yet explain the slowdown."""
        self._ever_timed |= timed
        self._since_test += 1
        self._healthy_for = self._healthy_for + 1 if healthy else 0
        self._unexplained_for = self._unexplained_for + 1 if unexplained and not timed else 0
        self._slowdown = unexplained
        if not unexplained:
            self._found_once.clear()
        patience = PATIENCE if suspects or self._ever_timed else 0
        gap = self._gap if unexplained is self._tested_in else self._gap // 4
        waited = self._since_test >= (MIN_GAP if self._found_once else max(MIN_GAP, gap))
        self._due = self._unexplained_for > patience and waited

    def take_pairs(self, step: Step, placement: tuple[int, ...]) -> tuple[Pair, ...]:
        """The links to test now, if any. `placement` has each rank's device id."""
        settled = self._healthy_for >= REFERENCE_STEP and not self._ever_timed
        if not self._due and (not settled or placement in self._referenced):
            return ()
        pairs = used_pairs(self._topology, step, self._ranks_per_node)
        self._for_reference = not self._due
        if self._for_reference:
            self._referenced.add(placement)
            # A healthy job is held only where peers are too few, or have made a link look slow.
            needed = self._peers_doubted or _lacks_peers(pairs, step.plan, self._ranks_per_node)
            return pairs if needed else ()
        if not self._found_once:
            rested = self._since_test > 4 * self._gap
            self._gap = FIRST_GAP if rested else min(2 * self._gap, MAX_GAP)
        self._due, self._since_test, self._tested_in = False, 0, self._slowdown
        return pairs

    def healthy_ms(self, pairs: Sequence[Pair], plan: Plan) -> dict[Pair, float]:
        """For those of these pairs whose healthy time is known."""
        ends = {pair: frozenset(map(plan.slot_of, pair)) for pair in pairs}
        return {pair: self._healthy_ms[e] for pair, e in ends.items() if e in self._healthy_ms}

    def take_result(
        self, result: HardwareResult, slow: Mapping[Pair, float], plan: Plan
    ) -> dict[Pair, float]:
        """Of the `slow` pairs and their usual times, return those that two tests have found."""
        if self._for_reference:
            if self._healthy_for >= REFERENCE_STEP:
                self._remember(result.transfer_ms, plan)
            else:
                self._referenced.discard(plan.placement)
            return {}
        found = {pair: ms for pair, ms in slow.items() if pair in self._found_once}
        self._found_once = set() if self._found_once else set(slow)
        if found:
            if len(self.healthy_ms(list(found), plan)) < len(found):
                # It may be slower than its peers by design. A test in health will tell.
                self._referenced.clear()
                self._peers_doubted = True
            self._gap = 0
            self._remember(found, plan)
        return found

    def _remember(self, healthy_ms: Mapping[Pair, float], plan: Plan) -> None:
        for pair, ms in healthy_ms.items():
            self._healthy_ms[frozenset(map(plan.slot_of, pair))] = ms
