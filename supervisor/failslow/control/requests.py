"""What may be asked of a job, by an operator's keys, the `failslow` command or the planner."""

import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Literal

from pydantic import Field

from failslow.bus import keys
from failslow.errors import Refusal
from failslow.protocol.orders import Drill, Message, Remedy, TrainerInfo
from failslow.topology.layout import Plan

_WHOLE_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")


class Request(Message):
    id: str = Field(default_factory=lambda: secrets.token_hex(8), pattern=r"^[\w-]{1,64}$")
    action: Literal["restart", "rebalance", "stop", "release", "drain", "requeue", "inject"]
    source: Literal["keys", "command", "planner"] = "command"
    change: Plan = Plan()
    """Empty fields stay as they are."""
    disk: bool = False
    nodes: tuple[int, ...] = ()
    drill: Drill | None = None
    """It names ranks until the controller takes it. None ends all drills."""
    seconds: float | None = None
    reason: str = ""

    def applied_to(self, plan: Plan) -> Plan:
        # The planner gives whole plans, in which an empty placement means the default one.
        placement = self.change.placement or (() if self.source == "planner" else plan.placement)
        if placement == tuple(range(len(placement))):
            placement = ()
        return Plan(
            self.change.layers or plan.layers,
            self.change.micro_batches or plan.micro_batches,
            placement,
        )


class Result(Message):
    state: Literal["pending", "done", "refused"]
    message: str = ""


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


def _check_counts(new: Sequence[int], old: Sequence[int], unit: str, holder: str) -> None:
    if not old:
        raise Refusal(f"This job's {unit} cannot be moved, as failslow has no hooks for them")
    if len(new) != len(old):
        raise Refusal(f"{list(new)} has {len(new)} entries, but the job has {len(old)} {holder}(s)")
    if min(new) < 1:
        raise Refusal(f"{list(new)} leaves a {holder} empty: each needs at least one of the {unit}")
    if sum(new) != sum(old):
        raise Refusal(f"{list(new)} adds up to {sum(new)} {unit}, but the job has {sum(old)}")


def check(request: Request, plan: Plan, trainer_info: TrainerInfo) -> None:
    """Refuse what this trainer could never take."""
    change, needs = request.change, list[Remedy]()
    if request.action in ("restart", "drain", "requeue"):
        needs.append("restart")
    if change.layers and change.layers != plan.layers:
        needs.append("repartition")
    if change.micro_batches and change.micro_batches != plan.micro_batches:
        needs.append("rebalance")
    if request.applied_to(plan).placement != plan.placement:
        needs.append("reassign")
    for remedy in needs:
        if remedy in trainer_info.refusals:
            raise Refusal(f"This job cannot take a {remedy}: {trainer_info.refusals[remedy]}")
    if change.layers:
        _check_counts(change.layers, plan.layers, "layers", "stage")
    if change.micro_batches or request.action == "rebalance":
        _check_counts(change.micro_batches, plan.micro_batches, "micro-batches", "replica")
    if change.placement and sorted(change.placement) != list(
        range(trainer_info.topology.world_size)
    ):
        raise Refusal("A placement must give each rank a slot of its own")
