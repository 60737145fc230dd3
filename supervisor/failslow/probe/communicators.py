"""Joining the ranks' memberships into communicators, and naming what each is for."""

from collections.abc import Iterable, Mapping
from typing import Literal

from failslow.measure.step import Communicator
from failslow.probe.format import Membership
from failslow.topology.layout import Topology


class CommunicatorTable:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        # For each id: its size, and the global rank at each place that has been reported.
        self._reported: dict[int, tuple[int, dict[int, int]]] = {}
        self._ambiguous: set[int] = set()
        self._complete: dict[int, Communicator] = {}
        self._published: dict[int, Communicator] | None = None

    @property
    def communicators(self) -> Mapping[int, Communicator]:
        """Those whose members have all reported. The same object until one is added or lost."""
        if self._published is None:
            self._published = dict(self._complete)
        return self._published

    def add(self, memberships: Iterable[Membership]) -> None:
        """Repeats are harmless. An id that two communicators claim is left out for good."""
        world_size = self._topology.world_size
        for communicator, group_rank, size, rank in memberships:
            valid = 0 <= group_rank < size and 0 <= rank < world_size
            if not valid or communicator in self._ambiguous:
                continue
            known_size, members = self._reported.setdefault(communicator, (size, {}))
            if known_size != size or members.setdefault(group_rank, rank) != rank:
                self._ambiguous.add(communicator)
                if self._complete.pop(communicator, None):
                    self._published = None
            elif len(members) == size and communicator not in self._complete:
                ranks = tuple(members[place] for place in range(size))
                self._complete[communicator] = Communicator(ranks, self._kind(ranks))
                self._published = None

    def _kind(self, ranks: tuple[int, ...]) -> Literal["tp", "pp", "dp", "other"]:
        """By what its members differ in. Context-parallel ranks count for "tp" and "dp" alike."""
        topology = self._topology
        stages, replicas = (
            len(set(map(coordinate, ranks))) > 1
            for coordinate in (topology.stage_of, topology.replica_of)
        )
        if stages:
            in_line = len({rank % (topology.shards * topology.dp) for rank in ranks}) == 1
            return "pp" if in_line else "other"
        if replicas:
            return "dp" if len({rank % topology.tp for rank in ranks}) == 1 else "other"
        return "tp" if len(ranks) > 1 else "other"
