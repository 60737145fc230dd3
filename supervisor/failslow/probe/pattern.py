"""Finding the sequence of calls that a rank repeats in every training step.

Calls repeat at several scales: layers, micro-batches, steps, and logging or evaluation intervals.
The step is taken to be the shortest repeat that closes like one: it holds a reduction, and no
longer repeat adds a large reduction (the gradients) to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from failslow.probe.format import Op

_SCALAR_BYTES = 64
_MIN_REPEATS = 4
_QUICK_NS = 20e6
_RAREST_SYMBOLS = 32
_REDUCTIONS = (Op.ALL_REDUCE, Op.REDUCE_SCATTER)

# How long a repeat must last before it is believed, by how much it looks like a step.
_PATIENCE_WITH_SCALAR_NS = 1e9
_PATIENCE_PLAIN_NS = 3e9
_PATIENCE_LAYERED_NS = 60e9
_PATIENCE_NESTED_NS = 900e9


def symbols_of(calls: np.ndarray, exact: bool) -> np.ndarray:
    """One number for each kind of call. Unless `exact`, sizes count only as scalar or large."""
    size = calls["bytes"] if exact else (calls["bytes"] > _SCALAR_BYTES).astype(np.uint64)
    route = (calls["peer"].astype(np.int64) << 8 | calls["op"]).view(np.uint64)
    return (
        calls["communicator"]
        + size * np.uint64(0x9E3779B97F4A7C15)
        + route * np.uint64(0xC2B2AE3D27D4EB4F)
    )


@dataclass(frozen=True)
class Pattern:
    """The calls of one step, in no order."""

    exact: bool
    symbols: np.ndarray
    counts: np.ndarray
    length: int
    marker: np.uint64
    """The call at which a step is cut: a collective that as many ranks as possible share."""
    routes: frozenset[int]
    """Its symbols without their exact sizes."""


@dataclass(frozen=True)
class _Repeat:
    calls: np.ndarray
    symbols: np.ndarray
    covered_ns: int
    """The time spent in it."""
    share: float
    """The part of the time since it first appeared that was spent in it."""
    loop_like: bool
    """Its timing and its surroundings are those of a training loop, and not of a model's layers."""
    nested: bool
    """Other reductions have come between its runs, as a step's do between its micro-batches."""

    def reductions(self, large: bool) -> set[int]:
        chosen = np.isin(self.calls["op"], _REDUCTIONS)
        chosen &= (self.calls["bytes"] > _SCALAR_BYTES) == large
        return set(self.symbols[chosen].tolist())

    def patience_ns(self) -> float:
        large = self.symbols[self.calls["bytes"] > _SCALAR_BYTES]
        if len(large) and self.reductions(large=False):
            return _PATIENCE_WITH_SCALAR_NS
        layered = len(large) and np.unique(large, return_counts=True)[1].max() >= 4
        if layered or (self.calls["peer"] >= 0).any() or not self.loop_like:
            return _PATIENCE_NESTED_NS if self.nested else _PATIENCE_LAYERED_NS
        return _PATIENCE_PLAIN_NS


def find_pattern(calls: np.ndarray, sizes: Mapping[int, int]) -> Pattern | None:
    """None until the evidence is enough. `sizes` gives each communicator's number of members."""
    # Sizes tell calls apart, but they change from step to step with packed sequences or experts.
    for exact in (True, False):
        symbols = symbols_of(calls, exact)
        found = (_measure(calls, symbols, period) for period in _candidate_periods(symbols))
        repeats = [repeat for repeat in found if repeat and repeat.share > 0.5]
        step = _choose(repeats)
        if step is not None:
            believed = step.covered_ns >= step.patience_ns()
            return _describe(step, exact, sizes) if believed else None
    return None


def _candidate_periods(symbols: np.ndarray) -> list[int]:
    """The usual distances between the rarer calls, each of which may occur a few times a step."""
    kinds, counts = np.unique(symbols, return_counts=True)
    recurring = counts >= _MIN_REPEATS
    periods = set()
    for kind in kinds[recurring][np.argsort(counts[recurring])[:_RAREST_SYMBOLS]]:
        at = (symbols == kind).nonzero()[0][-256:]
        for apart in range(1, min(8, len(at) // 3) + 1):
            gaps = np.sort(at[apart:] - at[:-apart])
            periods.add(int(gaps[(len(gaps) - 1) // 2]))
    return sorted(period for period in periods if period * _MIN_REPEATS <= len(symbols))


def _measure(calls: np.ndarray, symbols: np.ndarray, period: int) -> _Repeat | None:
    same = np.concatenate(([False], symbols[period:] == symbols[:-period], [False]))
    edges = (same[1:] != same[:-1]).nonzero()[0]
    starts, stops = edges[::2], edges[1::2] + period
    long_enough = stops - starts >= (_MIN_REPEATS - 1) * period
    starts, stops = starts[long_enough], stops[long_enough]
    if not len(starts):
        return None
    ends_ns = calls["end_ns"]
    spans_ns = ends_ns[stops - 1] - ends_ns[starts]
    longest = int(spans_ns.argmax())
    first = int(starts[longest])
    body = symbols[first : first + period]
    if _repeats_itself(body):
        return None
    # Another loop, such as an evaluation, may have the same length by chance.
    totals = np.concatenate((np.zeros(1, np.uint64), symbols.cumsum()))
    alike = totals[starts + period] - totals[starts] == body.sum()
    covered_ns = int(spans_ns[alike].sum())
    began = int(starts[alike][0])
    since_ns = int(ends_ns[-1] - ends_ns[began])
    low, high = np.percentile(np.diff(ends_ns[first : stops[longest] : period]), (25, 75))
    # A model's layers are quick or uneven, and other calls keep interrupting them.
    interrupted = alike.sum() > 1 and low < _QUICK_NS
    pipelined = (calls["peer"][began:] >= 0).any()
    loop_like = bool(high < 1.5 * low and not interrupted and not pipelined)
    reductions = symbols[began:][np.isin(calls["op"][began:], _REDUCTIONS)]
    nested = not np.isin(reductions, body).all()
    share = covered_ns / max(since_ns, 1)
    return _Repeat(calls[first : first + period], body, covered_ns, share, loop_like, nested)


def _repeats_itself(body: np.ndarray) -> bool:
    most = int(np.gcd.reduce(np.unique(body, return_counts=True)[1]))
    shifts = (len(body) // parts for parts in range(2, most + 1) if most % parts == 0)
    return any(np.array_equal(body[shift:], body[:-shift]) for shift in shifts)


def _choose(repeats: list[_Repeat]) -> _Repeat | None:
    """`repeats` come shortest first."""
    chosen = None
    for repeat in repeats:
        large = repeat.reductions(large=True)
        if not large and not repeat.reductions(large=False):
            continue
        if (
            chosen is None
            or chosen.patience_ns() >= _PATIENCE_LAYERED_NS
            or large - chosen.reductions(large=True)
        ):
            chosen = repeat
    return chosen


def _describe(step: _Repeat, exact: bool, sizes: Mapping[int, int]) -> Pattern:
    symbols, first, counts = np.unique(step.symbols, return_index=True, return_counts=True)
    examples = step.calls[first]
    # Nothing here depends on where in the step the repeat began, so a group's members agree.
    marker = max(
        (peer < 0, sizes.get(communicator, 0), -count, op, -nbytes if exact else 0, symbol)
        for communicator, peer, op, nbytes, count, symbol in zip(
            *(examples[name].tolist() for name in ("communicator", "peer", "op", "bytes")),
            counts.tolist(),
            symbols.tolist(),
            strict=True,
        )
    )[-1]
    routes = frozenset(symbols_of(examples, exact=False).tolist())
    return Pattern(exact, symbols, counts, len(step.symbols), np.uint64(marker), routes)
