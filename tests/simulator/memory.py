"""A node's snapshots, as its workers and its neighbour leave them."""

from typing import NamedTuple

from failslow.protocol.snapshots import Holding, Origin, SnapshotId
from tests.simulator.lineage import State


class Part(NamedTuple):
    """What the two ranks of one node have written."""

    snapshot: SnapshotId
    node: int
    state: State
    origin: Origin
    is_copy: bool = False


class Memory:
    def __init__(self):
        self.own, self.copies = {}, {}
        """Parts, by snapshot."""
        self.handed_over = None

    def outline(self):
        return (*self.own, None, *self.copies, self.handed_over)

    def parts(self):
        return [*self.own.values(), *self.copies.values()]


def holdings(parts):
    def ranks(snapshot, is_copy):
        chosen = (p for p in parts if (p.snapshot, p.is_copy) == (snapshot, is_copy))
        return tuple(2 * part.node + rank for part in chosen for rank in (0, 1))

    return tuple(
        Holding(
            snapshot=snapshot,
            world_size=2 * origin.nnodes,
            origin=origin,
            storable=True,
            ranks=ranks(snapshot, False),
            copies=ranks(snapshot, True),
        )
        for snapshot, origin in {part.snapshot: part.origin for part in parts}.items()
    )


def make_room(places, kept):
    """There are two places, and that of `kept` is never overwritten."""
    if len(places) == 2:
        del places[min(places.keys() - {kept})]


def complete(parts):
    """One part of each snapshot that these make up."""
    nodes = {}
    for part in parts:
        nodes.setdefault((part.snapshot, part.state), {})[part.node] = part
    return [held[0] for held in nodes.values() if 0 in held and len(held) == held[0].origin.nnodes]
