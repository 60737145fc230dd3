"""Which hardware is in which slot."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Device(NamedTuple):
    """What a rank runs on. Slowness stays with it, whichever slot or rank it has."""

    host: str
    gpu: str
    """Its UUID. With no GPU, a name for the rank's share of the host."""
    share: int = 0
    """Tells apart the slots that share one GPU."""


def devices_in_slots(hardware: Iterable[tuple[str, str]]) -> tuple[Device, ...]:
    """`hardware` has each slot's host and GPU."""
    seen: Counter[tuple[str, str]] = Counter()
    devices = []
    for place in hardware:
        devices.append(Device(*place, seen[place]))
        seen[place] += 1
    return tuple(devices)
