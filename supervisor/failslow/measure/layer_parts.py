"""What a model's layers are made of, and what each kind of part costs against the others.

A layer's kind names its parts in the symbols of Megatron's hybrid patterns. A hybrid model's layer
has one part, and a transformer layer has two: "*-", or "*E" with experts.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from failslow.measure.stats import low_median, places_of
from failslow.measure.step import PART_COLUMNS
from failslow.topology.layout import Topology

ATTENTION, DENSE, EXPERTS = map(list(PART_COLUMNS).index, "*-E")
STEADY = np.arange(len(PART_COLUMNS)) != EXPERTS
"""Parts whose time tells a device's speed. Experts take as long as the router makes them."""
_WINDOW, _FIRST_SAMPLES = 24, 5
# A guess counts so little that it settles only what no measurement does.
_GUESS_WEIGHT = 1e-3


@lru_cache(maxsize=8)
def parts_of(kinds: tuple[str, ...]) -> np.ndarray:
    """How many of each part the layers have, as [layer, part]."""
    counts = [[kind.count(symbol) for symbol in PART_COLUMNS] for kind in kinds]
    return np.array(counts, int).reshape(len(kinds), len(PART_COLUMNS))


def is_hybrid(rows: np.ndarray) -> bool:
    """Whether these RANK_ROW records are of a model whose layers need not have attention."""
    return any((rows[name] > 0).any() for part, name in PART_COLUMNS.items() if part not in "-E")


def part_ms(rows: np.ndarray) -> np.ndarray:
    """From RANK_ROW records, as [row, part]. Zero where there is none."""
    times = np.array([rows[name] for name in PART_COLUMNS.values()], float).T
    times = np.nan_to_num(times, posinf=0.0).clip(0)
    if not is_hybrid(rows):
        # Only the MLPs of transformer layers are timed.
        rest = np.nan_to_num(rows["layer_ms"], posinf=0.0) - times.sum(axis=1)
        times[:, ATTENTION] = rest.clip(0)
    return times


class PartWeights:
    """Learns from ranks that run several kinds of part, where the device's speed cancels out.

    Where no rank relates two kinds, the devices that run them are taken to have begun alike.
    """

    def __init__(self, topology: Topology, kinds: tuple[str, ...], together: int = 1) -> None:
        """`together` replicas share a set of experts."""
        self._topology, self._parts = topology, parts_of(kinds)
        self._group = topology.shards * together
        self._samples: deque[np.ndarray] = deque(maxlen=_WINDOW)
        self._first_guesses: list[np.ndarray] = []
        self._guess = self._logs = np.zeros(len(PART_COLUMNS))
        self._split: tuple[int, ...] = ()

    @property
    def learned(self) -> bool:
        return bool(self._samples)

    @property
    def of_layers(self) -> np.ndarray | None:
        return self._parts @ np.exp(self._logs) if self.learned else None

    def held(self, split: Sequence[int]) -> np.ndarray | None:
        """Each stage's parts as [stage, part], or None if these layers' kinds are not known."""
        stages = self._topology.pp
        if not len(self._parts) or sum(split) != len(self._parts) or len(split) % stages:
            return None
        held = np.zeros((stages, len(PART_COLUMNS)), int)
        np.add.at(held, np.repeat(np.arange(len(split)) % stages, split), self._parts)
        return held

    def related(self, split: Sequence[int]) -> np.ndarray:
        """A label for each stage. Devices' speeds compare only where a kind of part links them."""
        if (held := self.held(split)) is None:
            return np.zeros(self._topology.pp, int)
        telling = _telling(held) > 0
        linked = telling @ telling.T
        return np.asarray(np.linalg.matrix_power(linked, len(PART_COLUMNS)).argmax(axis=1))

    def cost_ms(self, split: Sequence[int], rows: np.ndarray) -> np.ndarray | None:
        """Each row's time for a part of weight 1, or None if its parts were not timed."""
        if (timed := self._timed(split, rows)) is None:
            return None
        return _cost(*timed, np.exp(self._logs))

    def add(self, split: tuple[int, ...], rows: np.ndarray, amounts: np.ndarray) -> None:
        """Take RANK_ROW records, and how much data each rank had."""
        measured = rows["layer_ms"] > 0
        rows, amounts = rows[measured], amounts[measured]
        if not len(rows) or (timed := self._timed(split, rows)) is None:
            return
        times, held = timed[0] / amounts[:, None], timed[1]
        if split != self._split:
            self._split, self._guess = split, self._logs
        logs = np.log(np.where(held > 0, times, np.nan) / held.clip(1))
        stages = places_of(self._topology, rows["rank"])[0]
        by_stage = np.array([_typical(logs[stages == each]) for each in np.unique(stages)])
        if len(self._first_guesses) < _FIRST_SAMPLES:
            self._guess_from(by_stage)
        sample = _fitted(np.where(STEADY, by_stage, np.nan), self._guess)
        beside = (held[:, EXPERTS] > 0) & held[:, STEADY].any(axis=1)
        if beside.any():
            experts = (logs[:, EXPERTS] - np.log(_cost(times, held, np.exp(sample))))[beside]
            # A group waits for the member whose experts got most.
            firsts = np.unique(rows["rank"][beside] // self._group, return_index=True)[1]
            sample[EXPERTS] = np.median(np.maximum.reduceat(experts, firsts))
        self._samples.append(sample)
        self._logs = np.median(self._samples, axis=0)

    def _guess_from(self, by_stage: np.ndarray) -> None:
        seen = np.isfinite(by_stage).any(axis=0)
        guess = np.zeros(len(seen))
        guess[seen] = np.nanmedian(by_stage[:, seen], axis=0)
        guess[seen] -= guess[seen].mean()
        self._first_guesses.append(guess)
        self._guess = np.median(self._first_guesses, axis=0)

    def _timed(
        self, split: Sequence[int], rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The times and the counts of each row's parts."""
        stages = places_of(self._topology, rows["rank"])[0]
        if (held := self.held(split)) is None or stages.max(initial=0) >= len(held):
            return None
        times, held = part_ms(rows), held[stages]
        missing = ((held > 0) & (times == 0)).any(axis=1) | ~held.any(axis=1)
        return None if missing[rows["layer_ms"] > 0].any() else (times, held)


def _telling(held: np.ndarray) -> np.ndarray:
    """The parts that a speed is read from: experts only where there is nothing else."""
    return held * (STEADY | ~held[:, STEADY].any(axis=1, keepdims=True))


def _cost(times: np.ndarray, held: np.ndarray, weights: np.ndarray) -> np.ndarray:
    telling = _telling(held)
    loads = telling @ weights
    return np.asarray((times * (telling > 0)).sum(axis=1) / np.where(loads > 0, loads, np.nan))


def _typical(logs: np.ndarray) -> np.ndarray:
    """One stage's [rank, part] as [part]. A device that is slow in some parts is outvoted."""
    has = np.isfinite(logs[0])
    level = logs[:, (has & STEADY).argmax() if (has & STEADY).any() else EXPERTS]
    return np.asarray(np.median(logs - level[:, None], axis=0) + low_median(level))


def _fitted(logs: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """Least squares for [stage, part] as the sum of a stage's level and a part's weight."""
    stages, parts = np.nonzero(np.isfinite(logs))
    unit = np.eye(len(guess) + len(logs))
    equations = [unit[parts] + unit[len(guess) + stages], _GUESS_WEIGHT * unit[: len(guess)]]
    values = np.concatenate([logs[stages, parts], _GUESS_WEIGHT * guess])
    return np.linalg.lstsq(np.vstack(equations), values, rcond=None)[0][: len(guess)]
