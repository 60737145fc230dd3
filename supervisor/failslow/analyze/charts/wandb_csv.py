"""Reads a W&B chart's export, with a `RUN - METRIC` column for each run, or a run's history."""

from collections.abc import Iterator

import numpy as np

from failslow.analyze.charts.curves import Curve, Curves, in_order, pick_curve
from failslow.analyze.charts.scalars import meaning_of, plain
from failslow.analyze.delimited import TableHeader, read_array
from failslow.errors import UserError

# The trainer's own count comes first: W&B's may count calls of `log`.
_STEPS = (
    *("trainerglobalstep", "trainglobalstep", "globalstep", "trainstep"),
    *("iterationstep", "iteration", "step"),
)
_CLOCKS = ("timestamp", "runtime", "relativetimeprocess", "relativetimewall")


def read_wandb_csv(name: str, header: TableHeader, lines: Iterator[str]) -> Curves | None:
    """None, with no line taken, if the header is not of this kind."""
    metrics: dict[str, dict[str, int]] = {"": {}}
    for place, cell in enumerate(header.cells):
        # These bound a group of runs or a bucket of steps, whose mean is the plain column.
        if not cell.strip().lower().endswith(("__min", "__max")):
            run, _, metric = cell.strip().rpartition(" - ")
            metrics.setdefault(run, {})[metric] = place
    shared = metrics.pop("")
    if "_step" in map(str.lower, shared):
        metrics = {"": shared}
    steps = _places(_STEPS, shared, metrics)
    # A log's line may end in ` - step`, but a chart has a metric besides.
    only_steps = all(plain(name) in _STEPS for own in metrics.values() for name in own)
    if only_steps or None in steps.values():
        return None
    clocks = _places(_CLOCKS, shared, metrics)
    known = {run: [name for name in own if meaning_of(name)] for run, own in metrics.items()}
    for run, own in metrics.items():
        header.columns[f"step of {run}"] = (steps[run] or 0, 1.0)
        header.columns.update({f"{name} of {run}": (own[name], 1.0) for name in known[run]})
        if (clock := clocks[run]) is not None:
            header.columns[f"clock of {run}"] = (clock, 1.0)
    source = Curves(name)
    table = dict(zip(header.columns, read_array(source, header, lines).T, strict=True))
    for run in metrics:
        scalars = [Curve(name, meaning_of(name), _points(table, name, run)) for name in known[run]]
        curve = pick_curve(scalars, run)
        if curve and (clocks[run] is not None or _states_times(curve)):
            source.curves.append(curve)
        else:
            source.note(f"The run {run!r} has no step times")
    if not source.curves:
        listed = ", ".join(sorted({repr(name) for own in metrics.values() for name in own}))
        raise UserError(
            f"{name} has no column of times with a known unit, among {listed[:300]}. Export the "
            "chart of a step time such as 'iteration-time', or end the heading of such a column "
            "in ' - step_time_s' or ' - step_time_ms'."
        )
    return source


def _states_times(curve: Curve) -> bool:
    return bool(curve.meaning and curve.meaning.role == "time" and curve.meaning.to_ms)


def _places(
    names: tuple[str, ...], shared: dict[str, int], metrics: dict[str, dict[str, int]]
) -> dict[str, int | None]:
    """For each run, the first of `names` among the shared columns and its own."""
    common = {plain(name): place for name, place in shared.items() if plain(name) in names}
    found = {}
    for run, own in metrics.items():
        places = {plain(name): place for name, place in own.items()} | common
        found[run] = next((places[name] for name in names if name in places), None)
    return found


def _points(table: dict[str, np.ndarray], name: str, run: str) -> np.ndarray:
    steps, values = table[f"step of {run}"], table[f"{name} of {run}"]
    points = np.c_[steps, table.get(f"clock of {run}", np.full(len(steps), np.nan)), values]
    # A run's cells are empty in the rows of steps that only other runs logged.
    return in_order(points[~np.isnan(steps + values)])
