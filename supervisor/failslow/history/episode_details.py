"""The devices and remedies that a job logged for its slowdowns, which step times do not show."""

from collections.abc import Sequence
from typing import NamedTuple

from failslow.analyze.run_folder import RunFolder
from failslow.analyze.source import StepSource
from failslow.history.records import read_records
from failslow.measure.step import Episode
from failslow.topology.placement import Location


class EpisodeDetails(NamedTuple):
    locations: Sequence[Location] = ()
    commands: tuple[str, ...] | None = None
    """The remedies that it would have taken."""


def logged_details(episodes: Sequence[Episode], source: StepSource) -> list[EpisodeDetails]:
    found: dict[tuple[int | None, tuple[int, ...]], EpisodeDetails] = {}
    if episodes and isinstance(source, RunFolder):
        commands = None
        for event in read_records(source.folder, 0).of("slowdown_detected", "slowdown_ended"):
            commands = commands if event.commands is None else event.commands
            known = [each for each in event.locations if each.host]
            found[event.detected_step, event.ranks] = EpisodeDetails(known, commands)
    return [found.get((each.detected_step, each.ranks), EpisodeDetails()) for each in episodes]
