"""Reads CSV, and its semicolon and tab cousins, into a table of steps."""

import csv
import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from failslow.analyze import numbers
from failslow.analyze.source import StepSource
from failslow.analyze.table import COLUMNS, Table
from failslow.analyze.text import take
from failslow.errors import UserError

HEADER_LINES = 50
SAMPLE_ROWS, SAMPLE_CHARACTERS = 2000, 2**22
LONGEST_ROW = 2**19
MOST_VALUES = 2**22

_TIME_NAMES = ("time", "step", "steptime", "itertime", "iterationtime", "elapsedtimeperiteration")
# A heading, without case or punctuation, gives a column and the factor to that column's unit.
_HEADINGS = {
    **{re.sub("_", "", name): (name, 1.0) for name in COLUMNS},
    **dict.fromkeys(("iteration", "iter", "globalstep", "steps"), ("step", 1.0)),
    **{f"{name}ms": ("time_ms", 1.0) for name in _TIME_NAMES},
    **{
        f"{name}{unit}": ("time_ms", 1000.0)
        for name in _TIME_NAMES
        for unit in ("s", "sec", "seconds")
        if f"{name}{unit}" != "steps"
    },
    "computes": ("compute_ms", 1000.0),
    "globalrank": ("rank", 1.0),
    "pprank": ("stage", 1.0),
    "globalbatchsize": ("batch_size", 1.0),
    "lmloss": ("loss", 1.0),
}
_COUNTS = ("step", "rank", "dp_rank", "stage", "batch_size")
_UNIT = re.compile(r"ms\s*$", re.IGNORECASE)
_TOTAL = re.compile(r'\s*"?((grand )?totals?|sum|average|mean):?"?[,;\t]', re.IGNORECASE)
_EXPECTED = "'step,time_ms', or 'step,rank,dp_rank,stage,compute_ms,step_ms' for each rank's times"


@dataclass(frozen=True)
class TableHeader:
    line: int
    delimiter: str
    cells: list[str]
    columns: dict[str, tuple[int, float]]
    """Each known column's position and unit."""


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.split()
    if '"' not in line:
        return line.rstrip("\n").split(delimiter)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return [line]


def possible_headers(lines: list[str]) -> Iterator[TableHeader]:
    """Each way to read one of these lines as a header, with no column known yet."""
    for number, line in enumerate(lines, 1):
        if len(line) <= LONGEST_ROW and "step" in line.lower():
            for delimiter in ",;\t":
                if len(cells := _split(line, delimiter)) > 1:
                    yield TableHeader(number, delimiter, cells, {})


def _is_count(column: str) -> bool:
    return column.partition(" of ")[0] in _COUNTS


def find_header(lines: list[str], name: str) -> TableHeader | None:
    """The header among a file's first lines, or None if the file is no table."""
    near_miss = None
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t| ":
            cells = _split(line, delimiter)
            columns: dict[str, tuple[int, float]] = {}
            repeated = None
            for position, cell in enumerate(cells):
                if known := _HEADINGS.get(re.sub(r"[\W_]", "", cell.lower())):
                    repeated = cell.strip() if known[0] in columns else repeated
                    columns[known[0]] = (position, known[1])
            if "step" not in columns or (delimiter == " " and len(columns) < len(cells)):
                continue
            if "time_ms" not in columns and not columns.keys() >= {"rank", "compute_ms"}:
                near_miss = near_miss or (len(cells) > 1 and (number, line.strip()))
            elif repeated:
                raise UserError(
                    f"{name}, line {number}: the column {repeated!r} says the same as an earlier "
                    "one. Remove or rename one of them."
                )
            else:
                return TableHeader(number, delimiter, cells, columns)
    if near_miss and near_miss[0] <= 5 and not any("|" in line for line in lines):
        raise UserError(
            f"{name}, line {near_miss[0]}: the header {near_miss[1][:200]!r} has no column of "
            f"times with a unit. Name the columns {_EXPECTED}."
        )
    return None


def _cells(
    header: TableHeader, sample: list[tuple[int, str]], columns: Collection[str]
) -> list[tuple[int, str]]:
    positions = sorted(header.columns[column][0] for column in columns)
    return [
        (number, _UNIT.sub("", row[place]))
        for number, line in sample
        for row in [_split(line, header.delimiter)]
        for place in positions[: bisect_left(positions, len(row))]
    ]


def _decimal_marks(header: TableHeader, sample: list[tuple[int, str]], name: str) -> dict[str, str]:
    """By column. A spreadsheet may keep timestamps as text while it rewrites the numbers."""
    clocks = [column for column in header.columns if column.partition(" of ")[0] == "clock"]
    others = [column for column in header.columns if not _is_count(column) and column not in clocks]
    clock_mark = numbers.decimal_mark_of(cell for _, cell in _cells(header, sample, clocks))
    mark = _decimal_mark(header, _cells(header, sample, others), name)
    return dict.fromkeys(header.columns, mark) | dict.fromkeys(clocks, clock_mark or mark)


def _decimal_mark(header: TableHeader, cells: list[tuple[int, str]], name: str) -> str:
    if mark := numbers.decimal_mark_of(cell for _, cell in cells):
        return mark
    usual = "," if header.delimiter == ";" else "."
    for number, cell in cells:
        if numbers.is_ambiguous(cell) and usual not in cell:
            raise UserError(
                f"{name}, line {number}: {cell.strip()!r} could have decimals or thousands. "
                "Save the times without thousands separators, or with two decimals."
            )
    return usual


def _is_cut_off(cells: list[str], previous: list[str]) -> bool:
    """Whether a last line without a newline lost a cell, or digits that matter."""
    if len(cells) != len(previous):
        return len(cells) < len(previous)
    last, before = (re.split(r"[.,]", row[-1].strip()) for row in (cells, previous))
    return len(last) == 1 and len(last[0]) < len(before[0]) and (len(before) > 1 or not last[0][2:])


def _body(header: TableHeader, lines: Iterator[str], name: str) -> Iterator[tuple[int, str]]:
    for number, line in islice(enumerate(lines, 1), header.line, None):
        if len(line) > LONGEST_ROW:
            raise UserError(
                f"{name}, line {number}: no row of step times is over {LONGEST_ROW:,} characters "
                "long. Check that it is the right file, or remove its long columns."
            )
        yield number, line


def _rows(
    table: StepSource,
    header: TableHeader,
    all_lines: Iterator[str],
    needed: Collection[str],
    garbled: float = math.nan,
) -> Iterator[list[float]]:
    """The known columns' numbers. A row is skipped if it lacks one that is needed.

    `garbled` stands for a cell that holds something other than a number.
    """
    lines = _body(header, all_lines, table.name)
    sample = take(lines, SAMPLE_ROWS, SAMPLE_CHARACTERS, lambda row: len(row[1]))
    marks = _decimal_marks(header, sample, table.name)
    columns = [
        (name, _is_count(name), marks[name], *place) for name, place in header.columns.items()
    ]
    width = len(header.cells)
    previous: list[str] = []
    for number, line in chain(sample, lines):
        cells = _split(line, header.delimiter)
        if cells == header.cells or not "".join(cells).strip():
            continue
        if line[-1] != "\n" and _is_cut_off(cells, previous):
            table.note("Skipped the last row, which looks cut off", number)
            continue
        previous = cells
        if len(cells) > width and "".join(cells[width:]).strip() and cells[0].strip()[:1].isdigit():
            raise UserError(
                f"{table.name}, line {number}: {len(cells)} cells under a header of {width}. "
                "With decimal commas, separate the cells with semicolons or quote them."
            )
        row = []
        for name, is_count, mark, position, unit in columns:
            cell = cells[position] if position < len(cells) else ""
            if not cell and name not in needed:
                row.append(math.nan)
                continue
            value = numbers.parse_whole(cell) if is_count else numbers.parse(cell, mark) * unit
            if value != value and not is_count:
                value = _second_try(cell, mark, unit, f"{table.name}, line {number}")
            if name in needed and not (value >= 0 if is_count else 0 < value < 1e30):
                table.skip(f"Skipped a row without a usable {name}", number)
                break
            row.append(value if is_count or value == value or not cell.strip() else garbled)
        else:
            yield row


def _second_try(cell: str, mark: str, unit: float, where: str) -> float:
    if unit == 1:
        cell = _UNIT.sub("", cell)
    value = numbers.parse(cell, mark) * unit
    if math.isnan(value) and numbers.decimal_mark_of([cell]):
        raise UserError(
            f"{where}: {cell.strip()!r} does not use {mark!r} for decimals as earlier rows do. "
            "Write all numbers in one way."
        )
    return value


def read_delimited(table: Table, header: TableHeader, lines: Iterator[str]) -> None:
    """Fill the table from all of a file's lines."""
    needed = {"step", "rank", "compute_ms" if "compute_ms" in header.columns else "time_ms"}
    if "rank" not in header.columns and "time_ms" in header.columns:
        needed = {"step", "time_ms"}
    table.fill(list(header.columns), _rows(table, header, lines, needed))


def read_array(source: StepSource, header: TableHeader, lines: Iterator[str]) -> np.ndarray:
    """A row for each of a file's, and a column for each known one.

    An empty cell is NaN, and one with text is infinite.
    """
    lines = ("\n" if _TOTAL.match(line) else line for line in lines)
    cells = chain.from_iterable(_rows(source, header, lines, {"step"}, math.inf))
    values = array("d", islice(cells, MOST_VALUES + 1))
    if len(values) > MOST_VALUES:
        raise UserError(
            f"{source.name} has over {MOST_VALUES:,} cells of steps, times and losses. Export "
            "fewer runs or steps, or name the columns 'step,time_ms', which has no limit."
        )
    if not values:
        raise UserError(
            " ".join([f"{source.name} has a header but no rows of step times.", *source.notes])
        )
    return np.frombuffer(values).reshape(-1, len(header.columns))
