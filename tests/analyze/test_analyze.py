"""`failslow analyze` on logs and tables, in the forms that people save them in."""

import bz2
import gzip
import json
import lzma
import random

import pyarrow
import pyarrow.parquet
import pytest
from click.testing import CliRunner

from failslow.analyze import text
from failslow.analyze.sources import open_source
from failslow.cli.analyze import analyze
from failslow.errors import UserError

TIMES = {step: (2000.5 if 41 <= step <= 60 else 1000.5) + step % 3 for step in range(1, 101)}
LINE = (
    " iteration {step:8d}/     100 | consumed samples: {samples:12d} | elapsed time per iteration "
    "(ms): {ms:.1f} | global batch size:    16 | lm loss: 2.500000E+00 | loss scale: 1.0 |\n"
)
LOG = "".join(LINE.format(step=step, samples=16 * step, ms=ms) for step, ms in TIMES.items())
CSV = "step,time_ms\n" + "".join(f"{step},{ms:.2f}\n" for step, ms in TIMES.items())


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def run(*arguments, stdin=None):
    return (
        CliRunner().invoke(analyze, list(map(str, arguments)), stdin, catch_exceptions=False).output
    )


def summary(path, stdin=None):
    result = json.loads(run(path, "--json", stdin=stdin))
    keys = ("first_step", "last_step", "cause", "ranks")
    return result["points"], [tuple(episode[key] for key in keys) for episode in result["episodes"]]


def times_in(path):
    return {step.step: round(step.time_ms, 2) for step, _ in open_source(path).readings()}


def table(row, header="step,time_ms\n", order=list):
    return header + "".join(row(step, TIMES[step]) + "\n" for step in order(TIMES))


ENCODINGS = {
    "plain": str.encode,
    "bom": lambda content: content.encode("utf-8-sig"),
    "utf-16": lambda content: content.encode("utf-16"),
    "utf-16 unmarked": lambda content: content.encode("utf-16-be"),
    "utf-32": lambda content: content.encode("utf-32"),
    "utf-32 unmarked": lambda content: content.encode("utf-32-le"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "cr": lambda content: content.replace("\n", "\r").encode(),
    "title and gaps": lambda content: ("Zoë\n\n" + content.replace("\n", "\n\n")).encode("cp1252"),
    "upper case": lambda content: content.upper().encode(),
    "colours": lambda content: content.replace("\n", "\x1b[0m\n\x1b[1;32m").encode(),
    "no last newline": lambda content: content.rstrip().encode(),
    "gzip in parts": lambda c: gzip.compress(c[:500].encode()) + gzip.compress(c[500:].encode()),
    "bzip2": lambda content: bz2.compress(content.encode()),
    "xz": lambda content: lzma.compress(content.encode(), preset=0),
    "bzip2 in parts": lambda c: bz2.compress(c[:500].encode()) + bz2.compress(c[500:].encode()),
    "xz of utf-16": lambda content: lzma.compress(content.encode("utf-16-le"), preset=0),
    "zeros from a crash": lambda content: content.replace("\n", "\n" + "\0" * 999, 1).encode(),
}


@pytest.mark.parametrize("content", [LOG, CSV], ids=["log", "csv"])
@pytest.mark.parametrize("form", ENCODINGS)
def test_every_saved_form_gives_the_same_result(save, monkeypatch, content, form):
    monkeypatch.setattr(text, "CHUNK_BYTES", 257)
    data = ENCODINGS[form](content)
    assert times_in(save(data)) == TIMES
    assert summary("-", data) == (100, [(41, 60, "unknown", [])])


SPELLINGS = {
    "semicolons": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "quoted thousands": table(lambda step, ms: f'{step},"{ms:,.2f}"'),
    "dotted thousands": table(
        lambda step, ms: f"{step};{int(ms) // 1000}.{ms % 1000:06.2f}"[:-3] + ",50",
        "Step;Time (ms)\n",
    ),
    "seconds": table(lambda step, ms: f"x,{ms / 1000},{step}.0", "host,time_s,iteration\n"),
    "newest first": table(lambda step, ms: f"{step},{ms}", order=reversed),
    "sorted as text": table(lambda step, ms: f"{step},{ms}", order=lambda t: sorted(t, key=str)),
    "totals": CSV + "Total,120150\n,\n",
    "log in seconds": "".join(
        f"3: [default0]: iteration {step}/ 9 | elapsed time per iteration (s): {ms / 1000} |\n"
        for step, ms in TIMES.items()
    ),
    "log from every rank": "".join(2 * line for line in LOG.splitlines(True)),
    "log on one line": LOG.replace("\n", ""),
}


@pytest.mark.parametrize("form", SPELLINGS)
def test_other_spellings_give_the_same_times(save, form):
    assert times_in(save(SPELLINGS[form])) == TIMES


@pytest.mark.parametrize(
    "content", [CSV + "101,10", CSV + "101", LOG + LOG[: LOG.index("1001.5") + 2]], ids=range(3)
)
def test_a_cut_off_last_line_is_skipped_and_noted(save, content):
    source = open_source(save(content))
    assert len(list(source.readings())) == 100
    assert len(source.notes) == 1


def test_a_cut_off_archive_gives_what_it_holds(save):
    source = open_source(save(gzip.compress(LOG.encode())[:-40]))
    assert 50 < len(list(source.readings())) < 100
    assert "compressed data is cut off" in " ".join(source.notes)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("flaw", ["cut off", "damaged"])
def test_a_bad_second_part_leaves_the_first_and_a_note(save, compress, flaw):
    second = compress(random.Random(0).randbytes(50_000))
    second = second[:12] if flaw == "cut off" else second[:4] + b"\xff" * 40 + second[44:]
    source = open_source(save(compress((LOG + "\n" * 512).encode()) + second))
    assert len(list(source.readings())) == 100
    assert f"compressed data is {flaw}" in " ".join(source.notes)


def test_the_name_of_a_file_says_nothing_of_its_compression(tmp_path):
    for name, data in (("plain.gz", LOG.encode()), ("gzip.xz", gzip.compress(LOG.encode()))):
        (tmp_path / name).write_bytes(data)
        assert times_in(tmp_path / name) == TIMES


def test_a_log_that_begins_in_ascii_goes_on_in_utf_8():
    chunks = iter([20 * LOG.encode(), "Zoë █\n".encode()])
    assert list(text.read_lines(chunks, "log", print))[-1] == "Zoë █\n"


def test_one_accent_in_windows_1252_is_read_as_such():
    chunks = iter([f"Zoë\n{CSV}".encode("cp1252")])
    assert next(text.read_lines(chunks, "table", print)) == "Zoë\n"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_no_break_space_between_thousands_is_read(save, encoding):
    content = table(lambda step, ms: f"{step};{ms:,.2f}", "step;time_ms\n")
    content = content.replace(",", "\xa0").replace(".", ",")
    assert times_in(save(content.encode(encoding))) == TIMES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("hello\n", "holds no step times"),
        (bytes(range(256)) * 9, "holds no step times"),
        ("step,time_ms\n", "no rows"),
        ("step,time\n1,2\n", "no column of times with a unit"),
        ("step,time_ms,step_ms\n1,2,3\n", "says the same"),
        ("step;time_ms\n1;1.234\n", "line 2: '1.234' could have decimals or thousands"),
        ("step,time_ms\n1,1234,5\n", "line 2: 3 cells"),
        ("step;time_ms\n1;12,5\n2;12.5\n", "line 3: '12.5' does not use"),
        ("step,rank,compute_ms\n1,99999999,5\n", "names rank 99999999"),
        (b"PK\x03\x04....", "save the sheet as CSV"),
        (b"PAR1 and no more", "not a whole Parquet trace"),
    ],
    ids=range(12),
)
def test_bad_input_is_refused_with_its_cause(save, content, message):
    with pytest.raises(UserError, match=message):
        run(save(content))


def test_a_missing_file_and_a_stray_folder_are_refused(tmp_path):
    with pytest.raises(UserError, match="No such file"):
        run(tmp_path / "nothing")
    with pytest.raises(UserError, match="not a failslow log folder"):
        run(tmp_path)


def test_a_log_gives_runs_losses_and_steps_with_other_work(save):
    lines = LOG.splitlines(True)
    lines.insert(10, " validation loss at iteration 10 | lm loss value: 7.6E+00 |\n")
    readings = list(open_source(save("".join(lines) + LOG)).readings())
    assert [(r.step.generation, r.step.step) for r in readings if not r.step.routine] == [
        (0, 1),
        (0, 11),
        (1, 1),
    ]
    assert {(r.loss, r.step.batch_size) for r in readings} == {(2.5, 16)}


def test_the_text_says_what_happened_what_it_cost_and_what_to_do(save):
    output = " ".join(run(save(LOG)).split())
    assert "Steps 41 to 60 took 2.00 times the healthy time, which cost 20.0 s" in output
    assert "What to do:" in output


def rank_times(slow_rank=None, last_stage_ms=100):
    """Stages vary fastest and rank numbers have gaps, unlike Megatron's default order."""
    for step in range(5, 100, 5):
        for index in range(6):
            stage, rank = index % 2, 4 * index
            ms = (last_stage_ms if stage else 100) * (2 if rank == slow_rank else 1)
            yield step, rank, index // 2, stage, ms + (step + index) % 2


def as_csv(rows):
    lines = (",".join(map(str, row)) + ",250\n" for row in rows)
    return "step,rank,dp_rank,stage,compute_ms,step_ms\n" + "".join(lines)


def as_parquet(rows):
    operations = [
        {"step": step, "rank": rank, "dp_rank": replica, "stage": stage}
        | {"optype": kind, "start_ts": 0.0, "duration": seconds}
        for step, rank, replica, stage, ms in rows
        for kind, seconds in (
            ("forward-compute", ms / 4000),
            ("backward-compute", 3 * ms / 4000),
            ("forward-recv", 0.25),
        )
    ]
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(operations), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "form", [as_csv, as_parquet, lambda rows: as_csv(sorted(rows, key=lambda row: row[1]))]
)
def test_times_of_each_rank_give_a_cause(save, form):
    assert summary(save(form(rank_times(slow_rank=12)))) == (19, [(5, 95, "compute", [12])])
    uneven = form(rank_times(last_stage_ms=180))
    assert summary("-", uneven) == (19, [(5, 95, "stage_imbalance", [])])
