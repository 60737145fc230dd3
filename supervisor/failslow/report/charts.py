"""The charts' geometry. Every x and y is a percentage, so that a chart fits any screen."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from failslow.history.goodput import FAILURES, undone_steps
from failslow.history.run_history import RunHistory
from failslow.history.timeline import merged, row_of
from failslow.report.formatting import duration

HEAT_MAP_LEVELS = (1.15, 1.3, 1.6, 2.0)
_POINTS = 900
_MAX_BANDS, _MAX_PINNED = 32, 8
_TICK_GAP = 8


class Tick(NamedTuple):
    at: float
    label: str


class Extent(NamedTuple):
    left: float
    width: float


class Mark(NamedTuple):
    at: float
    kind: str
    label: str


@dataclass(frozen=True)
class PlottedCurve:
    line: str
    spread: str
    ticks: list[Tick]


@dataclass(frozen=True)
class Band:
    """A row of the heat map."""

    label: str
    host: str
    pinned: bool
    paths: dict[str, str]


def _round_interval(span: float, count: int) -> float:
    power = 10.0 ** math.floor(math.log10(span / count))
    return next(power * n for n in (1, 2, 5, 10) if power * n * count >= span * 0.999)


def extent(history: RunHistory, start: int, stop: int) -> Extent:
    """Of the timeline's rows from `start` up to `stop`."""
    first, last = history.rows[start], history.rows[max(start, stop - 1)]
    width = last["position"] + last["count"] - first["position"]
    return Extent(*(round(100 * float(n) / history.length, 3) for n in (first["position"], width)))


def undone_extents(history: RunHistory) -> list[Extent]:
    undone = undone_steps(history.rows, history.records) > 0
    edges = np.flatnonzero(np.diff(undone, prepend=False, append=False))
    return [extent(history, start, stop) for start, stop in edges.reshape(-1, 2)[:_POINTS]]


def step_ticks(history: RunHistory) -> list[Tick]:
    rows, ticks = history.rows, list[Tick]()
    interval = max(1, _round_interval(history.length, 12))
    steps = np.ceil(rows["step"] / interval) * interval
    offsets = steps - rows["step"]
    for row in np.flatnonzero(offsets < rows["count"]):
        at = round(100 * float(rows["position"][row] + offsets[row] + 0.5) / history.length, 2)
        if not ticks or at - ticks[-1].at >= _TICK_GAP:
            step = int(steps[row])
            ticks.append(Tick(at, f"{step // 1000:,}k" if interval % 1000 == 0 else f"{step:,}"))
    return ticks


def marks(history: RunHistory) -> list[Mark]:
    """Plans, failures and other restarts. Those that would cover each other are drawn once."""
    found = [
        Mark(100 * change.new.position / history.length, "plan", f"P{change.number}")
        for change in history.changes
    ]
    firsts = {each.generation: each.position for each in reversed(history.stretches)}
    generations = sorted(firsts)
    for number, event in enumerate(history.records.of(*FAILURES), 1):
        later = np.searchsorted(generations, event.generation, side="right")
        position = firsts[generations[later]] if later < len(generations) else history.length
        if event.event == "loss_diverged" and event.step is not None:
            # A script that cannot go back trains on.
            row = history.rows[row_of(history.rows, event.step, event.generation)]
            position = int(row["position"] + row["count"])
        found.append(Mark(100 * position / history.length, "failure", f"F{number}"))
    taken = {mark.at for mark in found}
    restarts = (100 * position / history.length for position in firsts.values() if position)
    found += [Mark(at, "restart", "") for at in restarts if at not in taken]
    distinct = {(round(mark.at * 4), mark.kind): mark for mark in reversed(found)}
    return sorted(mark._replace(at=round(mark.at, 2)) for mark in distinct.values())


def _curve(
    x: np.ndarray, ys: list[np.ndarray], low: float, high: float, label: Callable[[float], str]
) -> PlottedCurve:
    """`ys` are the line, and then perhaps its least and its greatest values."""
    interval = _round_interval(max(high - low, abs(high) * 1e-3, 1e-6), 5)
    first = math.floor(low / interval)
    count = max(1, math.ceil(high / interval) - first)
    heights = [(100 - 100 * (y / interval - first) / count).clip(0, 100) for y in ys]
    line, *edges = ([f"{a:.2f},{b:.1f}" for a, b in zip(x, y, strict=True)] for y in heights)
    ticks = [
        Tick(round(100 * n / count, 2), label((first + n) * interval)) for n in range(count + 1)
    ]
    spread = f"M{' '.join(edges[0] + edges[1][::-1])}Z" if edges else ""
    return PlottedCurve(f"M{line[0]} {' '.join(line)}", spread, ticks)


def _points(history: RunHistory, counted: str) -> tuple[np.ndarray, np.ndarray]:
    rows = merged(history.rows, max(1, history.length / _POINTS))
    rows = rows[rows[counted] > 0]
    rows = rows[:: 1 + len(rows) // (8 * _POINTS)]
    return rows, 100 * (rows["position"] + rows["count"] / 2) / history.length


def step_time_curve(history: RunHistory) -> PlottedCurve | None:
    rows, x = _points(history, "routine")
    if not len(rows):
        return None
    means = rows["routine_ms"] / rows["routine"]
    # A few freak steps must not flatten the slowdowns.
    slowest = max((each.episode.slowdown for each in history.slowdowns), default=1)
    high = min(rows["most_ms"].max(), np.median(means) * max(4, 2 * slowest))
    ys = [means, rows["least_ms"], rows["most_ms"]] if rows["routine"].max() > 1 else [means]

    def label(ms: float) -> str:
        return f"{ms:g} ms" if high < 1000 else f"{ms / 1000:g} s" if high < 1e6 else duration(ms)

    return _curve(x, ys, 0, float(high) * 1.02, label)


def loss_curve(history: RunHistory) -> PlottedCurve | None:
    rows, x = _points(history, "losses")
    if not len(rows):
        return None
    means = rows["loss_sum"] / rows["losses"]
    return _curve(x, [means], float(means.min()), float(means.max()), lambda loss: f"{loss:.5g}")


def _paths(ratios: np.ndarray) -> dict[str, str]:
    levels = np.where(np.isnan(ratios), -1, np.digitize(ratios, HEAT_MAP_LEVELS))
    paths: dict[str, str] = {}
    column = 0
    for level, run in itertools.groupby(levels.tolist()):
        width = len(list(run))
        if level:
            name = "none" if level < 0 else str(level)
            paths[name] = f"{paths.get(name, '')}M{column} 0h{width}v1h-{width}z"
        column += width
    return paths


def heat_map_bands(history: RunHistory, noun: str) -> list[Band]:
    """A band shows its slowest device, and in a large job the slowest have bands of their own."""
    slowness, slots = history.slowness, history.slowness_slots
    hosts = {s: host for each in history.slowdowns for s, (_, host) in each.culprits.items()}

    def single(row: int, pinned: bool) -> Band:
        slot = slots[row]
        host = hosts.get(slot) or history.records.host_of(slot, math.inf)
        return Band(f"{noun} {slot}", host, pinned, _paths(slowness[row]))

    if len(slowness) <= _MAX_BANDS:
        return [single(row, slot in hosts) for row, slot in enumerate(slots)]
    excess = np.where(slowness >= HEAT_MAP_LEVELS[0], slowness - 1, 0).sum(axis=1)
    slow = np.flatnonzero(excess).tolist()
    worst = sorted(slow, key=lambda row: (slots[row] not in hosts, -excess[row]))
    bands = [single(row, True) for row in worst[:_MAX_PINNED]]
    size = -(-len(slowness) // _MAX_BANDS)
    for first in range(0, len(slowness), size):
        group = slowness[first : first + size]
        label = f"{slots[first]}–{slots[first + len(group) - 1]}"
        bands.append(Band(label, "", False, _paths(np.fmax.reduce(group))))
    return bands
