import dataclasses

import numpy as np
import pytest

from failslow.history import slowness_table, timeline
from failslow.history.run_history import read_history
from failslow.measure.slowness import rank_slowness
from failslow.measure.step import Episode, Step, rank_rows
from failslow.report import charts
from failslow.topology.layout import Topology
from failslow.topology.split import Plan
from tests.history.runs import MadeUpRun, eventful


def seconds(history):
    return {cause: round(ms / 1000, 1) for cause, ms in history.breakdown.lost_ms.items()}


def test_every_second_is_counted_once(tmp_path):
    history = read_history(eventful(tmp_path))
    assert seconds(history) == {
        "undone": 20,
        "compute": 18,
        "start": 10,
        "restarts": 8,
        "failures": 7,
        "other_work": 5,
        "end": 2,
    }
    assert history.breakdown.goodput == pytest.approx(150 / 220)
    assert history.won_ms == pytest.approx(40 * 800 - 2 * 4000, abs=1)
    assert [(s.name, s.ranks, s.failures) for s in history.suspects] == [
        ("gpu-001", [2], 0),
        ("gpu-000", [1], 1),
    ]
    assert not history.notes


def test_merged_rows_give_the_same_account(tmp_path, monkeypatch):
    exact = read_history(eventful(tmp_path))
    monkeypatch.setattr(timeline, "MAX_ROWS", 128)
    history = read_history(tmp_path)
    assert len(history.rows) < 128 < len(exact.rows)
    assert seconds(history) == pytest.approx(seconds(exact), abs=0.5)


def test_a_short_slowdown_in_a_long_run_keeps_its_gain(tmp_path, monkeypatch):
    monkeypatch.setattr(slowness_table, "COLUMNS", 4)
    assert read_history(eventful(tmp_path)).won_ms == pytest.approx(24_000, abs=1)


def test_a_drill_blames_no_host(tmp_path):
    history = read_history(eventful(tmp_path, drill=True))
    assert seconds(history)["drill"] == 18 and "compute" not in seconds(history)
    assert [suspect.name for suspect in history.suspects] == ["gpu-000"]


def test_slowness_stays_with_its_device_when_ranks_move(tmp_path):
    with MadeUpRun(tmp_path) as run:
        run.start(1)
        run.steps(30, 1000)
        run.slow = {0: 3}
        run.steps(10, 2000)
        episode = Episode(31, 40, 40, 2, "compute", (0,))
        run.tell(episode)
        run.replan(1, 1500, "", placement=(3, 1, 2, 0))
        run.tell(dataclasses.replace(episode, ranks=(3,)))
        run.steps(9, 1500)
    history = read_history(tmp_path)
    assert [(s.ranks, s.hosts) for s in history.slowdowns] == [([0], ["gpu-000"])]
    assert np.allclose(history.slowness[0, 30:], 3) and np.allclose(history.slowness[1:], 1)
    assert history.won_ms == pytest.approx(10 * 500 - 1000, abs=1)


def test_a_slowdown_that_no_event_tells_is_blamed_on_the_host_of_its_time(tmp_path):
    with MadeUpRun(tmp_path) as run:
        run.start(1)
        run.steps(40, 1000)
        run.slow = {3: 3}
        run.steps(30, 2000)
        run.event("node_replaced", node=1, host="spare")
        run.slow, run.hosts[1] = {}, "spare"
        run.start(5)
        run.steps(40, 1000)
    history = read_history(tmp_path)
    assert [(suspect.name, suspect.ranks) for suspect in history.suspects] == [("gpu-001", [3])]
    assert [(change.before_ms, change.after_ms) for change in history.changes] == [(2000, 1000)]
    assert history.won_ms is None


def test_nothing_is_won_once_the_fault_has_gone(tmp_path):
    with MadeUpRun(tmp_path) as run:
        run.start(1)
        run.steps(30, 1000)
        run.slow = {1: 3}
        run.steps(10, 2000)
        run.tell(Episode(31, 40, 40, 2, "compute", (1,)))
        run.slow = {}
        run.replan(3, 1100, "", layers=(5, 2, 5, 4))
        run.steps(9, 1100)
    assert read_history(tmp_path).won_ms == pytest.approx(-3000 - 10 * 100, abs=1)


def test_slowdowns_are_placed_in_their_own_generation_and_overlaps_count_once(tmp_path):
    with MadeUpRun(tmp_path) as run:
        run.start(1)
        run.steps(20, 1000)
        run.steps(10, 2000)
        run.tell(Episode(21, 30, 25, 2, "compute", (1,), lost_ms=10_000, ended=True))
        run.tell(Episode(21, 30, 26, 2, "link", (0, 3), lost_ms=10_000, ended=True))
        run.crash(1, 0, 1)
        run.steps(40, 1000)
    history = read_history(tmp_path)
    assert [(each.start, each.stop) for each in history.slowdowns] == [(20, 30)] * 2
    assert seconds(history) == {"undone": 30, "compute": 5, "link": 5, "start": 1, "failures": 1}


def test_a_lone_slow_rank_keeps_its_own_band(tmp_path):
    with MadeUpRun(tmp_path, Topology(8, 8, 16), 8, noise=0.02) as run:
        run.start(1)
        run.steps(6, 1000)
        run.slow = {777: 2.5}
        run.steps(2, 1000)
    bands = charts.heat_map_bands(read_history(tmp_path), "rank")
    assert [(b.label, b.host, b.paths) for b in bands if b.paths] == [
        ("rank 777", "gpu-097", {"4": "M6 0h2v1h-2z"}),
        ("768–799", "", {"4": "M6 0h2v1h-2z"}),
    ]


def test_without_layer_times_a_rank_is_judged_within_its_stage():
    rows = rank_rows(8)
    rows["compute_ms"] = [10, 10, 20, 5, 30, 30, 30, 15]
    step = Step(1, 50, plan=Plan((2, 2), (2, 2, 2, 1)), ranks=rows)
    assert rank_slowness(step, Topology(1, 2, 4))[1].tolist() == [1, 1, 2, 1, 1, 1, 1, 1]
