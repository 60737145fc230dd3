"""Log folders, and the per-rank history in them."""

import json
import resource
import signal
from dataclasses import asdict

import numpy as np
import pytest

from failslow.analyze.analysis import analyze_source
from failslow.analyze.sources import open_source
from failslow.errors import UserError
from failslow.measure.step import Episode, Step, rank_rows
from failslow.runlog.rank_history import FILE_NAME, RankHistory, read_rank_history
from failslow.topology.layout import Topology
from tests.detect.simulator import Job


def step_of(number, ranks=4):
    rows = rank_rows(ranks)
    rows["compute_ms"], rows["gpu_throttle"] = np.arange(ranks) + number, 0x40
    return Step(number, 100.0, ranks=rows)


def kept(folder):
    return [sample.step for sample in read_rank_history(folder)]


def test_history_is_readable_while_it_is_written(tmp_path):
    history = RankHistory(tmp_path)
    history.add(step_of(7))
    [sample] = read_rank_history(tmp_path)
    history.close()
    assert sample[:2] == (0, 7)
    assert sample.ranks.tobytes() == step_of(7).ranks.tobytes()


def test_history_stays_within_its_limit_and_spans_the_run_across_restarts(tmp_path):
    for start in range(0, 3000, 1000):
        history = RankHistory(tmp_path, limit_bytes=20_000)
        for number in range(start, start + 1000):
            history.add(step_of(number, ranks=32))
            assert (tmp_path / FILE_NAME).stat().st_size <= 20_000
        history.close()
    steps = kept(tmp_path)
    assert steps[0] == 0 and steps[-1] > 2800 and len(steps) > 20
    assert np.diff(steps).max() < 200


def test_a_torn_record_is_dropped_and_written_over(tmp_path):
    path = tmp_path / FILE_NAME
    for numbers in ([1, 2], [3, 4]):
        history = RankHistory(tmp_path)
        for number in numbers:
            history.add(step_of(number))
        history.close()
        path.write_bytes(path.read_bytes()[:-5])
    assert kept(tmp_path) == [1, 3]


def test_a_full_disk_costs_only_the_steps_that_did_not_fit(tmp_path):
    history = RankHistory(tmp_path)
    history.add(step_of(1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, limits[1]))
    try:
        history.add(step_of(2))
        history.add(step_of(3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    history.add(step_of(4))
    history.close()
    assert kept(tmp_path) == [1, 4]


def test_a_newer_history_is_neither_misread_nor_overwritten(tmp_path):
    content = b"failslow-ranks\n\x09\x00" + bytes(100)
    (tmp_path / FILE_NAME).write_bytes(content)
    RankHistory(tmp_path).add(step_of(1))
    assert (tmp_path / FILE_NAME).read_bytes() == content
    with pytest.raises(UserError, match="Upgrade"):
        kept(tmp_path)


@pytest.fixture
def folder(tmp_path):
    """A run whose rank 2 is slow in steps 21 to 40, killed while it wrote a line."""
    folder = tmp_path / "log_20260101_120000_rank0"
    folder.mkdir()
    (tmp_path / "latest").symlink_to(folder.name)
    (tmp_path / "log_20260101_120000_rank1").mkdir()
    job = Job(Topology(pp=2, dp=2), spikes=0)
    (folder / "run.json").write_text(json.dumps({"format": 1, "layout": asdict(job.topology)}))
    history, lines = RankHistory(folder), []
    for number in range(1, 71):
        job.step, job.slow = number, {2: 2} if 20 < number <= 40 else {}
        history.add(step := job.measure())
        fields = {"step": number, "time_ms": step.time_ms, "generation": 0, "loss": 1 / number}
        lines.append(json.dumps(fields | ({"plan": asdict(job.plan)} if number == 1 else {})))
    history.close()
    (folder / "steps.jsonl").write_text("\n".join([*lines, '{"step": 71, "ti']))
    return folder


@pytest.mark.parametrize(
    "path", [".", "..", "../latest", "steps.jsonl", "../log_20260101_120000_rank1"]
)
def test_a_folder_is_analysed_with_its_ranks(folder, path):
    analysis = analyze_source(open_source(folder / path))
    [episode] = analysis.episodes
    assert (episode.first_step, episode.last_step) == (21, 40)
    assert (episode.cause, episode.ranks) == ("compute", (2,))
    assert analysis.points == 70
    assert "line 71" in analysis.notes[0]


def test_a_cause_that_the_running_job_found_is_kept(folder):
    (folder / FILE_NAME).unlink()
    episode = Episode(21, 26, 26, 1.5, "link", (0, 1), ("A test showed it.",))
    event = {"event": "slowdown_detected", "step": 26, **asdict(episode)}
    (folder / "events.jsonl").write_text(json.dumps(event) + "\n")
    [found] = analyze_source(open_source(folder)).episodes
    assert (found.cause, found.ranks, found.evidence) == ("link", (0, 1), episode.evidence)
    assert found.lost_ms > 0


def test_a_newer_folder_is_refused(folder):
    (folder / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="Upgrade"):
        open_source(folder)
