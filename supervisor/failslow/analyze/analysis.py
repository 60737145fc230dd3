"""Runs the detector over a source."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from failslow.analyze.source import Reading, StepSource
from failslow.analyze.sources import unreadable
from failslow.detect.detector import Detector
from failslow.measure.step import Episode


@dataclass(frozen=True)
class Analysis:
    points: int
    healthy_ms: float | None
    episodes: list[Episode]
    notes: list[str]
    warning: str | None = None


def analyze_source(source: StepSource, visit: Callable[[Reading], None] | None = None) -> Analysis:
    """`visit` sees each reading, so that one pass can serve a chart as well."""
    detector = Detector(source.topology)
    episodes: list[Episode] = []
    points = 0
    run = None
    try:
        for reading in source.readings():
            points += 1
            # A run's last episode ends at the next run's first step.
            episodes += [_in_run(e, run) for e in detector.observe(reading.step) if e.ended]
            run = source.run_names.get(reading.step.generation)
            if visit:
                visit(reading)
        recorded = source.recorded_episodes()
    except OSError as error:
        raise unreadable(error, source.name) from None
    episodes += [_in_run(episode, run) for episode in detector.open_episodes]
    if recorded:
        episodes = _prefer_recorded(recorded, episodes)
    return Analysis(points, detector.healthy_ms, episodes, source.notes, source.warning)


def _in_run(episode: Episode, run: str | None) -> Episode:
    if run is None:
        return episode
    return replace(episode, evidence=(f"This is in the run {run!r}.", *episode.evidence))


def _overlap(first: Episode, second: Episode) -> bool:
    return first.first_step <= second.last_step and second.first_step <= first.last_step


def _prefer_recorded(recorded: list[Episode], replayed: list[Episode]) -> list[Episode]:
    """The running job saw traffic and tests that its log does not keep, so its word stands."""
    merged = [found for found in replayed if not any(_overlap(found, e) for e in recorded)]
    for episode in recorded:
        same = [
            e for e in replayed if _overlap(e, episode) and e.cause in (episode.cause, "unknown")
        ]
        if same and not episode.ended:
            # Its last event was written before most of the time was lost.
            lost_ms = max(episode.lost_ms, sum(found.lost_ms for found in same))
            episode = replace(episode, slowdown=same[-1].slowdown, lost_ms=lost_ms)
        merged.append(episode)
    return sorted(merged, key=lambda episode: episode.detected_step)
