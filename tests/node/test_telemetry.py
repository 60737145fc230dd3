"""From the ranks' reports to the controller's steps, with no processes."""

import time

import pytest

from failslow.control.steps import StepJoiner
from failslow.node.telemetry.sensors import Sensors
from failslow.node.telemetry.summaries import Telemetry
from failslow.protocol.reports import StepSummary
from failslow.protocol.worker_messages import StepReport
from failslow.topology.layout import Topology
from failslow.topology.split import Plan


class Node:
    """Two ranks, on a made-up clock."""

    def __init__(self, monkeypatch):
        self.sent, self.now = [], 0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self.telemetry = Telemetry(0, 1, [0, 1], None, Sensors([]), self.sent.append)

    def report(self, steps, *ranks):
        for step in steps:
            for rank in ranks:
                self.telemetry.add(rank, StepReport(step=step, time_ms=5, ended_at=1, ended_ns=1))

    def wait(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self.telemetry.poll(infer_steps=False)

    @property
    def steps(self):
        return [summary.step for summary in self.sent]


@pytest.fixture
def node(monkeypatch):
    node = Node(monkeypatch)
    node.report([1, 2], 0, 1)
    return node


def test_steps_go_on_without_a_rank_that_has_left_the_loop_until_it_is_back(node):
    node.report([3, 4, 5], 0)
    node.wait(3)
    assert node.steps == [1, 2, 3, 4, 5]
    node.report([6], 0)
    assert node.steps[-1] == 6
    node.report([7], 1, 0)
    node.report([8], 0)
    assert node.steps[-1] == 7 and len(node.sent[-1].ranks) == len(node.sent[0].ranks)


def test_a_rank_that_lags_but_reports_is_waited_for(node):
    node.report(range(3, 20), 0)
    for step in range(3, 20):
        node.wait(1)
        node.report([step], 1)
    assert node.steps == list(range(1, 20))
    assert len({len(summary.ranks) for summary in node.sent}) == 1


def test_a_step_that_a_rank_hung_or_died_in_never_counts(node):
    node.report([3, 4], 0)
    node.wait(100)
    node.telemetry.close()
    assert node.steps == [1, 2]


@pytest.mark.parametrize(("ending", "last"), [({"clean": True}, 9), ({}, 7)])
def test_the_last_uneven_steps_count_when_the_workers_are_gone(node, ending, last):
    node.report(range(3, 10), 0)
    node.telemetry.close(**ending)
    assert node.steps == list(range(1, last + 1))


def test_steps_go_on_without_a_node_only_if_it_is_heard_to_make_none():
    joiner = StepJoiner(Topology(dp=2), 2, 1, Plan(), after=0)

    def add(node, step):
        return joiner.add(StepSummary(node=node, generation=1, step=step, time_ms=5, ended_at=0))

    def hear(node, seconds):
        return [step for now in seconds for step in joiner.heard(node, now)]

    assert add(0, 1) == add(0, 2) == hear(1, range(100)) == []
    # Node 1 may only have lost its line to Redis.
    assert add(0, 3) == hear(0, range(100, 200)) == []
    steps = hear(1, range(200, 210)) + add(0, 4)
    assert [(step.measured.step, step.whole) for step in steps] == [(n, False) for n in range(1, 5)]
    assert add(1, 5) == [] and add(0, 5)[0].whole
