"""What a run's folder holds besides its measurements. Any of it may be missing or garbled."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, Field

from failslow.analyze.run_folder import MALFORMED
from failslow.analyze.text import numbered_lines
from failslow.history.recoveries import (
    FAILURES,
    GenerationSpan,
    LoggedStep,
    Start,
    add_step,
    find_recoveries,
)
from failslow.protocol.status import Recovery
from failslow.topology.placement import Location
from failslow.topology.split import Plan

# Of each kind of event, this many of the first and as many of the last are kept.
_KEPT_EVENTS = 1000
_MAX_KINDS = 64
_LONGEST_TEXT, _LONGEST_LOG_LINE, _MAX_LOG_LINES = 1200, 300, 40


def clipped(text: str, length: int = _LONGEST_TEXT) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _last_lines(lines: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(clipped(line, _LONGEST_LOG_LINE) for line in lines[-_MAX_LOG_LINES:])


def _seconds(moment: datetime) -> float:
    if not 1970 < moment.year < 3000:
        raise ValueError(moment)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


Text = Annotated[str, AfterValidator(clipped)]
Count = Annotated[int, Field(ge=0, lt=2**40)]


class _Device(BaseModel):
    rank: Count
    host: Text
    gpu_index: Count | None = None
    gpu_uuid: Text | None = None
    pci_bus_id: Text | None = None


class LoggedEvent(BaseModel, allow_inf_nan=False):
    event: Text
    timestamp: datetime
    message: Text = ""
    reason: Text = ""
    step: Count | None = None
    generation: Count = 0
    """That which was running. Most events do not say, and are given it as they are read."""
    hosts: tuple[Text, ...] = ()
    """The hosts that it concerns; in the file, a generation's hosts."""
    ranks: tuple[Count, ...] = ()
    nodes: tuple[Count, ...] = ()
    slots: tuple[Count, ...] = ()
    placement: tuple[Count, ...] = ()
    detected_step: Count | None = None
    cause: Text = ""
    by: Text = ""
    command: Text = ""
    log: Text = ""
    lines: Annotated[tuple[str, ...], AfterValidator(_last_lines)] = ()
    exit_code: int | None = None
    devices: tuple[_Device, ...] = ()
    """The first release logged neither this nor `commands` and `lost_steps`."""
    commands: tuple[Text, ...] | None = None
    lost_steps: Count | None = None
    source: Text = ""

    @property
    def locations(self) -> list[Location]:
        """A host that is not known is empty."""
        known = [Location(**vars(device)) for device in self.devices]
        return known or list(map(Location, self.ranks, self.hosts))

    @property
    def time(self) -> float:
        return _seconds(self.timestamp)


class _Trainer(BaseModel):
    pace_ms: float = 0


class _Settings(BaseModel):
    mitigate: Text = ""


class RunDescription(BaseModel):
    """From run.json."""

    nnodes: Annotated[int, Field(ge=1, le=2**17)] = 1
    nproc_per_node: Count = 0
    hosts: tuple[Text, ...] = ()
    device: Text = ""
    shared_gpus: Count = 0
    trainer: _Trainer | None = None
    settings: _Settings = _Settings()
    versions: dict[Text, Text] = {}


class Risk(NamedTuple):
    """What a crash right after `step` would have lost."""

    step: int
    last_good_step: int

    @property
    def steps(self) -> int:
        return max(0, self.step - self.last_good_step)


@dataclass
class Records:
    run: RunDescription = field(default_factory=RunDescription)
    events: list[LoggedEvent] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    spans: dict[int, GenerationSpan] = field(default_factory=dict)
    hosts: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """By node, from each generation that changed them."""
    notes: list[str] = field(default_factory=list)
    recoveries: list[Recovery] = field(default_factory=list)
    latest_risk: Risk | None = None
    greatest_risk: Risk | None = None

    def of(self, *kinds: str) -> list[LoggedEvent]:
        return [event for event in self.events if event.event in kinds]

    def host_of(self, slot: int, generation: float) -> str:
        """Empty if it is not known."""
        since = max((first for first in self.hosts if first <= generation), default=0)
        hosts, per_node = self.hosts.get(since, self.run.hosts), self.run.nproc_per_node
        return hosts[slot // per_node] if slot < len(hosts) * per_node else ""


def read_records(folder: Path, steps: int) -> Records:
    """Times are read for the first `steps` steps only, as a running job keeps adding more."""
    records = Records()
    try:
        records.run = RunDescription.model_validate_json((folder / "run.json").read_bytes())
    except (OSError, ValueError):
        records.notes.append("run.json is missing or garbled, so the job's settings are unknown.")
    _note_missing_nodes(folder, records)
    if not (folder / "events.jsonl").is_file():
        records.notes.append("events.jsonl is missing, so decisions and failures are unknown.")
    _read_events(folder, records)
    _read_steps(folder, steps, records)
    records.recoveries = find_recoveries(_starts(records), records.spans)
    return records


def _starts(records: Records) -> Iterator[Start]:
    failed = False
    for event in records.of("generation_started", *FAILURES):
        if event.event == "generation_started":
            yield Start(event.generation, event.step or 0, event.source, event.lost_steps, failed)
        failed = event.event in FAILURES


def _read_steps(folder: Path, steps: int, records: Records) -> None:
    good_step = None
    for _, line in numbered_lines(folder / "steps.jsonl"):
        if not steps:
            break
        try:
            entry: Any = json.loads(line)
            generation, seconds = int(entry["generation"]), float(entry["time_ms"]) / 1000
            step = int(entry["step"])
            steps -= 1
            ended = _seconds(datetime.fromisoformat(entry["timestamp"]))
            # It is logged only when it changes.
            logged = entry.get("last_good_step", good_step)
            good_step = None if logged is None else int(logged)
        except MALFORMED:
            continue
        if not (0 < seconds < 1e7 and 0 <= step < 2**40):
            continue
        routine = bool(entry.get("routine", True))
        add_step(records.spans, LoggedStep(generation, step, seconds, ended, routine))
        records.latest_risk = None
        if good_step is not None and good_step >= 0:
            risk = records.latest_risk = Risk(step, good_step)
            if not records.greatest_risk or risk.steps > records.greatest_risk.steps:
                records.greatest_risk = risk


def _note_missing_nodes(folder: Path, records: Records) -> None:
    stem, found, own = folder.name.rpartition("_rank")
    if not (found and own.isdecimal()):
        return
    nodes = range(records.run.nnodes)
    if missing := [str(n) for n in nodes if not (folder.parent / f"{stem}_rank{n}").is_dir()]:
        named = ", ".join(missing[:12]) + f" and {len(missing) - 12} more" * (len(missing) > 12)
        lacks = "the job's steps and events are" if missing[0] == "0" else "their full output is"
        records.notes.append(
            f"No log folder is here for node{'s' * (len(missing) > 1)} {named}: {lacks} missing."
        )


def _read_events(folder: Path, records: Records) -> None:
    first: list[tuple[int, LoggedEvent]] = []
    last: dict[str, deque[tuple[int, LoggedEvent]]] = defaultdict(
        lambda: deque(maxlen=_KEPT_EVENTS)
    )
    hosts: tuple[str, ...] = ()
    plan, generation, garbled = Plan(), 0, 0
    for number, line in numbered_lines(folder / "events.jsonl"):
        try:
            event = LoggedEvent.model_validate(json.loads(line))
            _seconds(event.timestamp)
        except MALFORMED:
            garbled += 1
            continue
        if event.event == "generation_started":
            plan, generation = Plan(placement=event.placement), event.generation
            if event.hosts and event.hosts != hosts:
                hosts = records.hosts[generation] = event.hosts
        placed = all(rank < len(plan.placement) for rank in event.ranks)
        slots = event.slots or (tuple(map(plan.slot_of, event.ranks)) if placed else event.ranks)
        event.hosts = tuple(records.host_of(slot, generation) for slot in slots)
        event.generation, event.slots, event.placement = generation, slots, ()
        known = event.event in records.counts or len(records.counts) < _MAX_KINDS
        kind = event.event if known else "other"
        records.counts[kind] += 1
        (first if records.counts[kind] <= _KEPT_EVENTS else last[kind]).append((number, event))
    kept = first + [pair for pairs in last.values() for pair in pairs]
    records.events = [event for _, event in sorted(kept, key=lambda pair: pair[0])]
    if garbled:
        records.notes.append(f"Skipped {garbled:,} cut-off or garbled line(s) of events.jsonl.")
    for kind in ("generation_started", "slowdown_detected", "worker_failed", "plan_applied"):
        if (left_out := records.counts[kind] - 2 * _KEPT_EVENTS) > 0:
            records.notes.append(f"Skipped {left_out:,} {kind} events in the middle of the run.")
