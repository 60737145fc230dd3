import json
import re
import shutil

import pytest
from click.testing import CliRunner

from failslow.cli.main import main
from failslow.report import page
from failslow.topology.layout import Topology
from tests.history.runs import MadeUpRun, eventful
from tests.report.browser import CHROMIUM, look_at

MARKUP = '</pre><script>alert(1)</script><img src=x>"{{ 7 * 7 }}&amp;'


def report(*arguments, code=0, **options):
    result = CliRunner().invoke(main, ["report", *map(str, arguments)], **options)
    assert result.exit_code == code, result.output or result.exception
    return result.output


def text_of(path):
    body = path.read_text().partition("<body>")[2]
    return " ".join(re.sub(r"<[^>]*>", "", body).split())


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium")
def test_a_browser_shows_the_story_and_keeps_log_text_as_text(tmp_path):
    folder = eventful(tmp_path, MARKUP + "x" * 150, trainer={"pace_ms": 6})
    report(tmp_path)
    for seen in look_at(folder / "report.html", (1200, 360)):
        text = seen["text"]
        story = (
            *("Rank 2 on host gpu-001", "from step 41 to 90", "won back 24.0 s", "Emulated"),
            *("68.2%", "Time lost by cause", "Hosts to check", "[4, 4, 4, 4] to [4, 6, 2, 4]"),
            *("2.00 s to 1.20 s", "Step time and loss", "Ranks over time", "each generation"),
            *("Decisions", "Reason: Rank 2 is slow.", "Failures", "rank 1 on gpu-000"),
            f"Traceback (most recent call last):\n{MARKUP}",
        )
        assert re.search(".*".join(map(re.escape, story)), text, re.S), text
        assert not {"script", "img"} & set(seen["tags"])
        assert seen["overflow"] <= 0 and seen["requests"] == 0
        assert len(seen["lines"]) == 2 and min(seen["lines"]) > 0.5
        [(label, *extent)] = seen["hot"]
        assert label == "rank 2" and extent == pytest.approx([40 / 170, 90 / 170], abs=0.01)


def test_the_page_names_nothing_to_fetch_and_labels_drills(tmp_path):
    path = page.write_report(eventful(tmp_path, drill=True))
    assert not re.search(r'https?:|url\(|@import|src=|href="(?!data:)', path.read_text())
    assert "from step 41 to 90, in a drill" in text_of(path)
    assert "Emulated" not in text_of(path) and "partial" not in text_of(path)


def test_virtual_stages_are_told_by_stage_unless_only_chunks_changed(tmp_path):
    with MadeUpRun(tmp_path, Topology(pp=2, chunks=2)) as run:
        run.start(1, layers=(3, 3, 3, 3))
        run.steps(5, 1000)
        for layers in ((2, 4, 3, 3), (3, 4, 2, 3)):
            run.replan(1, 1000, "Asked for.", layers=layers)
            run.steps(5, 1000)
    path = page.write_report(run.folder)
    assert "Layers per stage went from [6, 6] to [5, 7]" in text_of(path)
    assert "Layers per model chunk went from [2, 4, 3, 3] to [3, 4, 2, 3]" in text_of(path)
    cells = re.findall(r'data-name="Layers">(.*)', path.read_text())
    assert [re.findall(r">(\d+)<", cell) for cell in cells] == [["6", "6"], *[["5", "7"]] * 2]


def test_a_killed_job_with_a_missing_node_gets_a_partial_report(tmp_path):
    folder = eventful(tmp_path)
    shutil.rmtree(tmp_path / "log_20260101_000000_rank1")
    for name in ("steps.jsonl", "events.jsonl", "ranks.bin"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-25])
    text = text_of(page.write_report(folder))
    for phrase in ("report is partial", "for node 1", "of steps.jsonl", "of events.jsonl"):
        assert phrase in text
    assert "still running or was killed. Its latest step is 149" in text
    assert "Rank 2 on host gpu-001 was slow" in text


@pytest.mark.parametrize("name", ["run.json", "events.jsonl", "steps.jsonl"])
def test_a_missing_file_is_named(tmp_path, name):
    folder = eventful(tmp_path)
    (folder / name).unlink()
    text = text_of(page.write_report(folder))
    assert "report is partial" in text and (name in text or "not finished a step" in text)


def test_node_0_may_be_the_missing_one(tmp_path):
    folder = eventful(tmp_path)
    shutil.copy(folder / "run.json", tmp_path / "log_20260101_000000_rank1")
    shutil.rmtree(folder)
    assert "for node 0: the job&#39;s steps" in text_of(page.write_report(tmp_path))


@pytest.mark.parametrize("value", [None, -1, 1e300, "\ud800\x1b", [[]], {}])
def test_no_garbled_field_stops_the_report(tmp_path, value):
    folder = eventful(tmp_path, drill=True)
    for name in ("events.jsonl", "steps.jsonl"):
        entries = [json.loads(line) for line in (folder / name).read_text().splitlines()]
        kinds = {entry.get("event"): entry for entry in entries}.values()
        with (folder / name).open("a") as file:
            for entry in kinds:
                file.writelines(json.dumps(entry | {field: value}) + "\n" for field in entry)
    assert "Time lost by cause" in text_of(page.write_report(folder))


def test_a_run_that_failed_before_its_first_step(tmp_path):
    with MadeUpRun(tmp_path) as run:
        run.start(5)
        run.crash(3, 0, 5, "ImportError: apex", ["import apex"])
        run.finish(1, "Gave up")
    text = text_of(page.write_report(tmp_path))
    for phrase in ("run failed at step 0", "0.0%", "rank 3 on gpu-001", "import apex", "no step"):
        assert phrase in text


def test_long_lists_lose_their_middles(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MAX_BYTES", 300_000)
    with MadeUpRun(tmp_path) as run:
        run.start(1)
        for number in range(60):
            run.steps(2, 1000)
            run.crash(0, run.step, 1, f"error {number}.", ["<" * 1000] * 20)
    path = page.write_report(tmp_path)
    assert path.stat().st_size <= 300_000
    assert re.search(r"error 0\..*failures left out here.*error 59\.", text_of(path))


def test_a_megatron_log_from_a_pipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = "".join(
        f" iteration {step}/ 9000 | elapsed time per iteration (ms): "
        f"{(1500 if 2000 < step <= 3000 else 1000) + step % 7} | lm loss: 2.5E+00 |\n"
        for step in range(10, 5001, 10)
    )
    assert report("-", input=log) == "The report is in report.html\n"
    text = text_of(tmp_path / "report.html")
    assert "unknown cause slowed the job from step 2,0" in text
    assert 90 < float(re.search(r"Goodput([\d.]+)%", text)[1]) < 92


def test_bad_paths_are_explained_and_no_log_is_overwritten(tmp_path):
    folder = eventful(tmp_path)
    assert "Cannot read" in report(tmp_path / "nothing", code=2)
    assert "Cannot write" in report(folder, "-o", tmp_path / "no" / "page.html", code=2)
    assert "Cannot write" in report(folder, "-o", tmp_path, code=2)
    log = tmp_path / "times.csv"
    log.write_text("step,time_ms\n1,5\n")
    for source, output in ((folder, folder / "steps.jsonl"), (log, log)):
        before = output.read_bytes()
        assert "own logs" in report(source, "-o", output, code=2)
        assert output.read_bytes() == before
    report(log, "-o", tmp_path / "one.html")
    assert "in 1 step." in text_of(tmp_path / "one.html")
