"""Read requests from what an operator has typed."""

import itertools
import re
from collections.abc import Mapping, Sequence

from failslow.bus import keys
from failslow.errors import Refusal
from failslow.protocol.requests import Request
from failslow.topology.split import Plan

_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:60] + "...")


def parse_counts(text: str, what: str) -> tuple[int, ...]:
    """Read `3,5` or `[3, 5]`."""
    inner = text.strip()
    if inner.startswith("[") and inner.endswith("]"):
        inner = inner[1:-1]
    parts = [part.strip() for part in inner.split(",")]
    if not all(map(_WHOLE_NUMBER.fullmatch, parts)):
        raise Refusal(f"{what} must be a list of whole numbers such as [5, 3], not {_quote(text)}")
    return tuple(map(int, parts))


def parse_distribution(text: str | None) -> tuple[int, ...]:
    if not (text or "").strip().startswith("["):
        raise Refusal(
            f"{keys.BATCH_DISTRIBUTION} must be a list such as [5, 3], not {_quote(text or '')}"
        )
    return parse_counts(text or "", keys.BATCH_DISTRIBUTION)


def _number(key: str, text: str | None) -> int:
    if text is None or not _WHOLE_NUMBER.fullmatch(text.strip()):
        raise Refusal(f"{key} must be a whole number, not {_quote(text or '')}")
    return int(text)


def parse_restart(
    control: str, values: Mapping[str, str | None], changed: Sequence[str], stages: int
) -> Request:
    """`values` holds the layer keys; `changed` names those set since the controller wrote them."""
    if control.strip() not in (keys.RESTART_IN_MEMORY, keys.RESTART_ON_DISK):
        raise Refusal(
            f"{keys.TERMINATE_CTL} must be {keys.RESTART_IN_MEMORY} (hand over in memory) or "
            f"{keys.RESTART_ON_DISK} (on disk), not {_quote(control)}"
        )
    names = [f"{keys.LAYERS_PREFIX}{stage}" for stage in range(stages)]
    offsets = [f"{keys.OFFSET_PREFIX}{stage}" for stage in range(stages)]
    if extra := [key for key in changed if key not in names + offsets]:
        raise Refusal(f"{extra[0]} names no stage: this job has stages 0 to {stages - 1}")
    layers: tuple[int, ...] = ()
    # Keys that nobody has set may show a split that another request is about to replace.
    if changed:
        layers = tuple(_number(name, values.get(name)) for name in names)
    for key, first in zip(offsets, itertools.accumulate(layers, initial=0), strict=False):
        if key in changed and (given := _number(key, values[key])) != first:
            fault = "leaves a gap" if given > first else "overlaps"
            raise Refusal(f"{key} is {given}, which {fault}: layers {list(layers)} need {first}")
    disk = control.strip() == keys.RESTART_ON_DISK
    return Request(action="restart", source="keys", change=Plan(layers), disk=disk)
