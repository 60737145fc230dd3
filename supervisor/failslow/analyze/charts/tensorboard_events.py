"""Reads TensorBoard's event files. Each folder is a run, and each file in it one process."""

import math
import re
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from failslow.analyze.charts.curves import Curve, Curves, pick_curve
from failslow.analyze.charts.scalars import meaning_of
from failslow.errors import UserError

_DEPTH = 5
_RANK_FOLDER = re.compile(r"(^|/)rank[-_]?\d+$")


def is_event_file(start: bytes) -> bool:
    return b"\x1a\x0dbrain.Event:" in start[:64]


def find_event_files(folder: Path) -> list[Path]:
    found = (path for depth in range(_DEPTH) for path in folder.glob("*/" * depth + "*tfevents*"))
    # A link such as `latest` shows a run twice.
    return list({path.resolve(): path for path in sorted(found) if path.is_file()}.values())


def read_event_folder(folder: Path, paths: list[Path]) -> Curves:
    source = Curves(str(folder))
    names: set[str] = set()
    curves = []
    for path in paths:
        run = _RANK_FOLDER.sub("", path.parent.relative_to(folder).as_posix()) or "."
        with path.open("rb") as file:
            curves.append(pick_curve(_scalars(source, file, path.name, names), run))
    return _filled(source, curves, names)


def read_event_file(name: str, file: BinaryIO) -> Curves:
    source = Curves(name)
    names: set[str] = set()
    return _filled(source, [pick_curve(_scalars(source, file, "The file", names), "")], names)


def _filled(source: Curves, found: list[Curve | None], names: set[str]) -> Curves:
    curves = [curve for curve in found if curve]
    if not curves:
        listed = ", ".join(map(repr, sorted(names)[:12])) or "none"
        problem = (
            f"{source.name} holds no step times and no loss. Its scalars are: {listed}. Have the "
            "trainer log one of the two; Megatron needs --log-timers-to-tensorboard for the time."
        )
        raise UserError(" ".join([problem, *source.notes]))
    began: dict[str, float] = {}
    curves.sort(key=lambda curve: curve.points[0, 1])
    for curve in sorted(curves, key=lambda curve: began.setdefault(curve.run, len(began))):
        if source.curves and _is_another_rank(source.curves[-1], curve):
            source.note("Where several ranks wrote the same steps, only one was read")
        else:
            source.curves.append(curve)
    return source


def _is_another_rank(earlier: Curve, curve: Curve) -> bool:
    (first_step, _, _), (_, ended_at, _) = earlier.points[0], earlier.points[-1]
    step, began_at, _ = curve.points[0]
    return earlier.run == curve.run and step == first_step and began_at < ended_at


def _scalars(source: Curves, file: BinaryIO, file_name: str, names: set[str]) -> list[Curve]:
    """The scalars that mean something. `names` gathers those of all."""
    points: dict[str, array[float]] = {}
    for event in _events(source, file, file_name):
        for value in event.summary.value:
            if len(names) < 100:
                names.add(value.tag)
            if meaning_of(value.tag) and (scalar := _scalar(value)) is not None:
                row = event.step, event.wall_time, scalar
                points.setdefault(value.tag, array("d")).extend(row)
    return [
        Curve(name, meaning_of(name), np.frombuffer(rows).reshape(-1, 3))
        for name, rows in points.items()
    ]


def _events(source: Curves, file: BinaryIO, file_name: str) -> Iterator[Any]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
    except ImportError:
        raise UserError(
            f"{source.name} holds TensorBoard's events. To read them: "
            "pip install 'failslow[tensorboard]'"
        ) from None
    # TensorBoard's own checksum is in Python, and would take most of the time.
    pywrap_tensorflow.crc32c = google_crc32c.value
    reader = pywrap_tensorflow.PyRecordReader_New(f"/dev/fd/{file.fileno()}")
    while True:
        try:
            reader.GetNext()
            yield Event.FromString(reader.record())
        except errors.OutOfRangeError:
            return
        except (errors.DataLossError, DecodeError, MemoryError, OverflowError) as error:
            if "truncated" in str(error):
                return source.note(f"{file_name} is cut off; what comes before the cut was read")
            if "event crc32" not in str(error):
                return source.note(
                    f"{file_name} is damaged; only what comes before the damage was read"
                )
            source.skip(f"{file_name} has damaged events, which were skipped")
            # Or it would read the same event again.
            reader._buffer = b""


def _scalar(value: Any) -> float | None:
    if value.WhichOneof("value") == "simple_value":
        return value.simple_value
    if not value.HasField("tensor") or any(dim.size != 1 for dim in value.tensor.tensor_shape.dim):
        return None
    from tensorboard.util.tensor_util import make_ndarray

    try:
        return float(make_ndarray(value.tensor).item())
    except (TypeError, ValueError, KeyError):
        return math.nan
