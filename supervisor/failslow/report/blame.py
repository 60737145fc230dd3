"""Decide which hosts are worth checking. A fault that repeats at one step points at none."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from failslow.report.records import Event, Records
from failslow.report.slowdowns import Slowdown


@dataclass(frozen=True)
class Suspect:
    """A host to check, or a rank where the log names no hosts."""

    name: str
    slowdowns: list[Slowdown]
    ranks: list[int]
    failures: int
    bad_steps: list[int]
    """Its result was not finite in these, and was finite when they were made again."""

    @property
    def lost_ms(self) -> float:
        return sum(slowdown.episode.lost_ms for slowdown in self.slowdowns)


def repeated_failures(records: Records) -> set[int]:
    """The generations whose crash or hang comes from the job: its data, code or settings."""
    reached = {start.generation: start.step for start in records.of("generation_started")}
    reached |= {generation: span.last_step for generation, span in records.spans.items()}
    by_place: dict[tuple[str, int], set[int]] = defaultdict(set)
    for event in records.of("worker_failed", "hang_detected"):
        # No data or code makes a whole node go silent.
        if not event.nodes and (step := reached.get(event.generation)) is not None:
            by_place[event.event, step].add(event.generation)
    # A script may crash on its own NaN.
    diverged = {event.generation for event in records.of("loss_diverged")}
    return diverged.union(*(each for each in by_place.values() if len(each) > 1))


def _named(event: Event) -> Iterator[tuple[int, str]]:
    return zip(event.ranks, event.hosts, strict=False)


def find_suspects(found: list[Slowdown], records: Records, repeated: set[int]) -> list[Suspect]:
    blamed: dict[str, dict[int, Slowdown]] = defaultdict(dict)
    ranks: dict[str, set[int]] = defaultdict(set)

    def note(rank: int, host: str) -> str:
        name = host or f"The host of rank {rank}"
        ranks[name].add(rank)
        return name

    for slowdown in found:
        for rank, host in () if slowdown.drill else slowdown.culprits.values():
            blamed[note(rank, host)][id(slowdown)] = slowdown
    failures: Counter[str] = Counter()
    for event in records.of("worker_failed", "hang_detected"):
        if event.nodes or event.generation not in repeated:
            failures.update({note(rank, host) for rank, host in _named(event) if host})
    bad_steps: dict[str, set[int]] = defaultdict(set)
    for event in records.of("loss_recovered"):
        for rank, host in _named(event):
            bad_steps[note(rank, host)].add(event.step or 0)
    suspects = [
        Suspect(
            name,
            list(blamed[name].values()),
            sorted(ranks[name]),
            failures[name],
            sorted(bad_steps[name]),
        )
        for name in sorted(ranks)
    ]
    # Wrong results are worse than lost time.
    return sorted(suspects, key=lambda s: (-len(s.bad_steps), -s.lost_ms, -s.failures))
