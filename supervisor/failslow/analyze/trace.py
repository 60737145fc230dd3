"""Reads per-operation Parquet traces, as published by ByteDance's StragglerAnalysis."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from failslow.analyze.table import Table
from failslow.errors import UserError

MAGIC = b"PAR1"
_PLACE = ["step", "rank", "dp_rank", "stage"]
_NEEDED = [*_PLACE, "optype", "start_ts", "duration"]
_TOTALS = {"forward": "sum", "backward": "sum", "start": "min", "end": "max"}


def read_trace(table: Table, file: BinaryIO) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(
            f"{table.name} is a Parquet file. To read it: pip install 'failslow[parquet]'"
        ) from None
    try:
        parquet = pyarrow.parquet.ParquetFile(file)
        if missing := [name for name in _NEEDED if name not in parquet.schema_arrow.names]:
            raise UserError(
                f"{table.name} lacks the columns {', '.join(missing)}. A trace needs "
                f"{', '.join(_NEEDED)}. Save any other table as CSV."
            )
        parts = [_totals(_operations(batch)) for batch in parquet.iter_batches(columns=_NEEDED)]
        if not parts:
            raise UserError(f"{table.name} holds no operations. Check how it was exported.")
        totals = _totals(pyarrow.concat_tables(parts))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(
            f"{table.name} is not a whole Parquet trace ({error}). Copy or export it again."
        ) from None
    names = [*_PLACE, "forward_ms", "backward_ms", "compute_ms", "time_ms"]
    table.fill(names, _rows(totals))


def _operations(batch: Any) -> Any:
    import pyarrow
    import pyarrow.compute as compute

    kind = batch["optype"].cast(pyarrow.string())
    start, seconds = (batch[name].cast(pyarrow.float64()) for name in ("start_ts", "duration"))
    columns = {name: batch[name].cast(pyarrow.int64()) for name in _PLACE}
    for name in ("forward", "backward"):
        columns[name] = compute.if_else(compute.equal(kind, f"{name}-compute"), seconds, 0.0)
    operations = pyarrow.table({**columns, "start": start, "end": compute.add(start, seconds)})
    return operations.filter(compute.greater_equal(columns["rank"], 0)).drop_null()


def _totals(operations: Any) -> Any:
    totals = operations.group_by(_PLACE).aggregate(list(_TOTALS.items()))
    names = [f"{name}_{function}" for name, function in _TOTALS.items()]
    return totals.select([*_PLACE, *names]).rename_columns([*_PLACE, *_TOTALS])


def _rows(totals: Any) -> Iterator[list[float]]:
    spans = totals.group_by("step").aggregate([("start", "min"), ("end", "max")]).to_pylist()
    step_ms = {span["step"]: 1000 * (span["end_max"] - span["start_min"]) for span in spans}
    for batch in totals.sort_by("step").to_batches(max_chunksize=4096):
        for row in batch.to_pylist():
            forward, backward = 1000 * row["forward"], 1000 * row["backward"]
            place = [row[name] for name in _PLACE]
            yield [*place, forward, backward, forward + backward, step_ms[row["step"]]]
