"""Tell whether a snapshot is a state that this command could have reached."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from failslow.protocol.snapshots import Origin, Part

SHAPES = "the weights' names and shapes"


@dataclass
class Lineage:
    """What a job writes into its snapshots, and expects of those that it loads."""

    definition: dict[str, str]
    origin: Origin

    def differences(self, part: Part, inherited: bool) -> list[str]:
        """`inherited`: an earlier start took it, whose command may have been another."""
        found = differences(part.definition, self.definition)
        theirs, ours = part.origin, self.origin
        if not (inherited and theirs.run):
            return found
        if ours.ckpt_step not in (None, theirs.ckpt_step):
            found.append(_words("--ckpt-step", theirs.ckpt_step, ours.ckpt_step))
        # Once the run has a checkpoint of its own, the flags that began it no longer count.
        if ours.source.flags and not theirs.checkpoint:
            if ours.source.flags != theirs.source.flags:
                began = theirs.source.flags or "fresh weights"
                found.append(_words("the run's beginning", began, ours.source.flags))
            elif 0 < ours.source.step < theirs.source.step:
                name = f"the step of {ours.source.flags}"
                found.append(_words(name, theirs.source.step, ours.source.step))
        return found


def as_definition(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def differences(theirs: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    """A name that only one side has is from another release, and proves nothing."""
    names = [name for name, value in ours.items() if theirs.get(name, value) != value]
    found = [_words(name, theirs[name], ours[name]) for name in names if name != SHAPES]
    return found or [f"{name} differ" for name in names]


def _words(name: str, theirs: object, ours: object) -> str:
    return f"{name} is {theirs} there and {ours} here"
