"""Reads the `Wall time,Step,Value` file that TensorBoard downloads for one scalar."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from failslow.analyze.charts.curves import Curve, Curves, in_order
from failslow.analyze.charts.scalars import Meaning, meaning_of, plain
from failslow.analyze.delimited import TableHeader, read_array
from failslow.errors import UserError

_COLUMNS = {"step": "step", "walltime": "clock", "value": "value"}
_SUFFIXES = re.compile(r"( ?\(\d+\))?(\.[a-z]\w{1,3})*$", re.IGNORECASE)


def read_tensorboard_csv(name: str, header: TableHeader, lines: Iterator[str]) -> Curves | None:
    """None, with no line taken, if the header is not of this kind."""
    places = {plain(cell): place for place, cell in enumerate(header.cells)}
    if not places.keys() >= _COLUMNS.keys():
        return None
    # Only the file's name may say which scalar it is: run-RUN-tag-TAG.csv.
    _, tagged, tag = _SUFFIXES.sub("", PurePath(name).name, count=1).rpartition("tag-")
    if re.search(r"vs(samples|tokens)$", plain(tag)):
        raise UserError(f"{name} counts samples or tokens as steps. Download the plain scalar.")
    meaning: Meaning | None = meaning_of(tag)
    if not tagged and meaning and meaning.role != "time":
        meaning = None
    source = Curves(name)
    header.columns.update({column: (places[key], 1.0) for key, column in _COLUMNS.items()})
    points = in_order(read_array(source, header, lines))
    curve = Curve(tag if tagged or meaning else "Value", meaning, points)
    if meaning and meaning.role == "loss":
        curve.losses.update(zip(*points[:, ::2].T.tolist(), strict=True))
    source.curves.append(curve)
    return source
