"""Steps from rows of numbers: one row for each step, or one for each rank and step.

The rows wait in a temporary file, because the ranks' layout and the rows' order are known only
when all have been seen.
"""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from failslow.analyze.source import Reading, StepSource
from failslow.errors import UserError
from failslow.measure.step import RANK_ROW, Step, rank_rows
from failslow.topology.layout import Topology

_MEASURES = tuple(name for name in RANK_ROW.names or () if RANK_ROW[name].kind == "f")
COLUMNS = ("step", "time_ms", "loss", "batch_size", "rank", "dp_rank", "stage", *_MEASURES)
CHUNK_ROWS = 2**14
MAX_BYTES_TO_SORT = 2**25
MAX_RANKS = 2**17


@dataclass(frozen=True)
class ListedLayout(Topology):
    """A layout that a table spells out, in whatever order it numbers its ranks."""

    stages: Any = field(default=None, compare=False, repr=False)
    replicas: Any = field(default=None, compare=False, repr=False)
    listed: int = 0
    """The ranks that the table has, which are fewer than `world_size` where they have gaps."""

    def stage_of(self, rank: int) -> int:
        return self.stages[rank]

    def replica_of(self, rank: int) -> int:
        return self.replicas[rank]


class Table(StepSource):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the table)
        weakref.finalize(self, self._spool.close)
        self._type = np.dtype([])
        self._names: Sequence[str] = ()
        self._needs_sorting = False

    def fill(self, names: Sequence[str], rows: Iterable[Sequence[float]]) -> None:
        self._names, self._type = names, np.dtype([(name, "f8") for name in names])
        places: dict[int, tuple[float, float]] = {}
        count = rises = falls = 0
        last = np.zeros(0)
        rows = iter(rows)
        while batch := list(islice(rows, CHUNK_ROWS)):
            chunk = np.array(batch, "f8").view(self._type)[:, 0]
            self._spool.write(chunk.tobytes())
            moves = np.diff(np.r_[last, chunk["step"]])
            last = chunk["step"][-1:]
            count += len(chunk)
            rises += int((moves > 0).sum())
            falls += int((moves < 0).sum())
            if "rank" in names:
                self._note_places(chunk, places)
        self.lines_read = count
        if not count:
            raise UserError(
                " ".join([f"{self.name} has a header but no rows of step times.", *self.notes])
            )
        if places:
            self.topology = _topology(places)
        shuffled = len(places) > 1 and rises + falls > 0.75 * count
        fits = count * self._type.itemsize <= MAX_BYTES_TO_SORT
        if falls and fits:
            # A restart repeats steps. Without repeats, the rows were only put in another order.
            steps = np.concatenate([chunk["step"] for chunk in self._chunks()])
            shuffled |= len(np.unique(steps)) == rises + falls + 1
        self._needs_sorting = shuffled or falls > max(rises / 4, 1)
        if self._needs_sorting and not fits:
            raise UserError(f"{self.name} is too large to sort. Sort its rows by step first.")
        if self._needs_sorting:
            self.note("The rows were not in the order of their steps, and were sorted")

    def _note_places(self, chunk: np.ndarray, places: dict[int, tuple[float, float]]) -> None:
        if chunk["rank"].max() >= MAX_RANKS:
            raise UserError(
                f"{self.name} names rank {chunk['rank'].max():.0f}. "
                f"The rank column must hold global ranks, below {MAX_RANKS}."
            )
        for row in chunk[np.unique(chunk["rank"], return_index=True)[1]]:
            stage = row["stage"] if "stage" in self._names else 0.0
            replica = row["dp_rank"] if "dp_rank" in self._names else math.nan
            places.setdefault(int(row["rank"]), (stage, replica))

    def _chunks(self) -> Iterator[np.ndarray]:
        offset = 0
        while True:
            self._spool.seek(offset)
            data = self._spool.read(-1 if self._needs_sorting else CHUNK_ROWS * self._type.itemsize)
            if not data:
                return
            offset += len(data)
            chunk = np.frombuffer(data, self._type)
            yield chunk[np.argsort(chunk["step"], kind="stable")] if self._needs_sorting else chunk

    def _rank_groups(self) -> Iterator[np.ndarray]:
        held = np.zeros(0, self._type)
        for chunk in self._chunks():
            rows = np.concatenate([held, chunk])
            *whole, held = np.split(rows, np.flatnonzero(np.diff(rows["step"])) + 1)
            yield from whole
            held = held[-MAX_RANKS:]
        yield held

    def _entries(self) -> Iterator[tuple[dict[str, float], np.ndarray | None]]:
        """Each step's own values, and its RANK_ROW records."""
        if "rank" not in self._names:
            for chunk in self._chunks():
                for row in chunk.tolist():
                    yield dict(zip(self._names, row, strict=True)), None
            return
        for group in self._rank_groups():
            group = group[np.unique(group["rank"], return_index=True)[1]]
            ranks = rank_rows(len(group))
            for name in {"rank", *_MEASURES}.intersection(self._names):
                ranks[name] = group[name].clip(-1e30, 1e30)
            values = {name: float(np.fmax.reduce(group[name])) for name in self._names}
            if not values.get("time_ms", 0) > 0:
                values["time_ms"] = values["compute_ms"]
            yield values, ranks

    def readings(self) -> Iterator[Reading]:
        generation, previous = 0, -1
        for values, ranks in self._entries():
            step = int(values["step"])
            if step == previous:
                self.note("Where a step has several rows, only the first was read")
                continue
            generation += step < previous
            previous = step
            loss, batch_size = values.get("loss", math.nan), values.get("batch_size", 0)
            yield Reading(
                Step(
                    step,
                    values["time_ms"],
                    generation,
                    batch_size=int(batch_size) if batch_size > 0 else None,
                    ranks=ranks,
                ),
                loss if math.isfinite(loss) else None,
            )


def _topology(places: dict[int, tuple[float, float]]) -> ListedLayout:
    ranks = np.array(sorted(places))
    listed = np.array([places[rank] for rank in ranks.tolist()])
    stages = np.unique(listed[:, 0], return_inverse=True)[1]
    if np.isnan(listed[:, 1]).any():
        for stage in range(stages.max() + 1):
            listed[stages == stage, 1] = np.arange(np.count_nonzero(stages == stage))
    replicas = np.unique(listed[:, 1], return_inverse=True)[1]
    by_rank = np.zeros((2, ranks[-1] + 1), np.int64)
    by_rank[:, ranks] = stages, replicas
    pp, dp = int(stages.max()) + 1, int(replicas.max()) + 1
    tp = math.ceil((ranks[-1] + 1) / (pp * dp))
    return ListedLayout(tp, pp, dp, stages=by_rank[0], replicas=by_rank[1], listed=len(ranks))
