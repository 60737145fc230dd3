"""Virtual stages and context parallelism."""

from dataclasses import replace

import pytest

from failslow.detect.detector import Detector
from failslow.detect.hardware import preflight_test
from failslow.detect.link_tests import used_pairs
from failslow.measure.step import Clock, Step
from failslow.probe.communicators import CommunicatorTable
from failslow.probe.format import Membership
from failslow.topology.layout import Topology
from tests.detect.simulator import Job

VIRTUAL, CONTEXT = Topology(pp=2, dp=2, chunks=2), Topology(tp=2, cp=2, dp=2)


@pytest.mark.parametrize(
    "topology",
    [VIRTUAL, replace(CONTEXT, pp=2), Topology(cp=2, pp=2), Topology(2, 2, 2, 2, chunks=3)],
    ids=str,
)
def test_a_slow_rank_is_named_alone(topology):
    job = Job(topology)
    assert job.run(20) == []
    job.slow[3] = 1.5
    job.run(20)
    assert {(episode.cause, episode.ranks) for episode in job.events} == {("compute", (3,))}


@pytest.mark.parametrize("told", [Topology(pp=2, chunks=2), Topology(pp=2)], ids=["live", "log"])
def test_a_stage_has_the_layers_of_all_its_chunks(told):
    job = Job(Topology(pp=2, chunks=2))
    job.detector = Detector(told)
    job.replan(layers=(1, 4, 7, 4))
    assert job.run(40) == []


@pytest.mark.parametrize("waiting", [[5], [6], [5, 6, 7]], ids=["tensor", "context", "both"])
def test_a_test_tells_a_slow_rank_from_the_shards_that_wait_for_it(waiting):
    def hide_waits(step):
        for name in ("compute_ms", "layer_ms"):
            step.ranks[name][waiting] = step.ranks[name][4]
        return replace(step, traffic=None)

    job = Job(Topology(tp=2, cp=2, dp=4), spikes=0)
    job.clock, job.edit = Clock.ENQUEUE, hide_waits
    job.run(20)
    job.slow[4] = 2
    job.run(20)
    assert {episode.ranks for episode in job.events if episode.ranks} == {(4,)}


def test_the_links_among_context_parallel_ranks_are_tested():
    assert {(0, 1), (2, 3), (0, 2), (0, 4)} <= set(preflight_test(CONTEXT).pairs)
    assert {(0, 1), (2, 3), (0, 2), (0, 4)} <= set(used_pairs(CONTEXT, Step(1, 1.0), 8))


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [((0, 1), "tp"), ((0, 2), "tp"), ((0, 2, 4, 6), "dp"), ((2, 10), "pp"), ((0, 10), "other")],
)
def test_what_a_communicator_is_for(ranks, kind):
    table = CommunicatorTable(replace(CONTEXT, pp=2))
    table.add(Membership(7, place, len(ranks), rank) for place, rank in enumerate(ranks))
    assert table.communicators[7].kind == kind
