"""Naming the ranks that a hung job is waiting for."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from failslow.measure.step import Clock, Communicator
from failslow.probe.format import LaneKind, Position

# The ranks that must all make the same calls, each with its position if it has reported one.
_Meeting = dict[int, Position | None]


def late_ranks(
    positions: Iterable[Position], communicators: Mapping[int, Communicator]
) -> tuple[int, ...]:
    """The ranks that others wait for and that wait for nobody themselves.

    Empty if everyone has entered the same calls, or if the ranks wait for each other in a circle.
    """
    known = [Position(*position) for position in positions]
    # A stuck GPU's host may be ahead of all others, so the devices' word comes first.
    on_device = [position for position in known if position.clock == Clock.DEVICE]
    if stuck := _stuck_devices(on_device, communicators):
        return tuple(sorted(stuck))
    on_host = [position for position in known if position.clock != Clock.DEVICE]
    return tuple(sorted(_late_hosts(on_host, communicators)))


def _stuck_devices(
    positions: list[Position], communicators: Mapping[int, Communicator]
) -> set[int]:
    """GPUs that run no NCCL kernel, though one is queued that a peer is already running."""
    awaited: set[int] = set()
    for meeting in _meetings(positions, communicators):
        present = [position for position in meeting.values() if position]
        if any(position.entered > position.finished for position in present):
            awaited.update(each.rank for each in present if each.issued > each.entered)
    return awaited - {each.rank for each in positions if each.entered > each.finished}


def _late_hosts(positions: list[Position], communicators: Mapping[int, Communicator]) -> set[int]:
    awaited: set[int] = set()
    waiting: set[int] = set()
    reporting = {position.rank for position in positions}
    for meeting in _meetings(positions, communicators):
        issued = {rank: position.issued if position else 0 for rank, position in meeting.items()}
        counts = {count for rank, count in issued.items() if rank in reporting}
        least = min(counts if len(counts) > 1 else issued.values())
        ahead = [each for each in meeting.values() if each and each.issued > least and _waits(each)]
        if ahead:
            furthest = max(position.issued for position in ahead)
            waiting.update(position.rank for position in ahead)
            awaited.update(rank for rank, count in issued.items() if count < furthest)
    late = awaited - waiting
    # A rank that reported nothing may itself be waiting, so it is named only for want of another.
    return late & reporting or late


def _waits(position: Position) -> bool:
    """An NCCL call returns at once and holds up the GPU; a Gloo call only holds up its waiter."""
    return position.clock == Clock.ENQUEUE or position.entered > position.finished


def _meetings(
    positions: list[Position], communicators: Mapping[int, Communicator]
) -> Iterator[_Meeting]:
    """One for each communicator's collectives, and one for each sender and receiver in it."""
    found: dict[tuple[int, tuple[int, ...]], _Meeting] = defaultdict(dict)
    for position in positions:
        communicator = communicators.get(position.communicator)
        if communicator is None:
            continue
        ends: tuple[int, ...] = ()
        if position.kind != LaneKind.COLLECTIVE:
            if not 0 <= position.peer < len(communicator.ranks):
                continue
            ends = (position.rank, communicator.ranks[position.peer])
            ends = ends if position.kind == LaneKind.SEND else ends[::-1]
        found[position.communicator, ends][position.rank] = position
    for (identity, ends), meeting in found.items():
        yield {rank: meeting.get(rank) for rank in ends or communicators[identity].ranks}
