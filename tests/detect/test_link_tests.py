"""Slow links on NCCL with default flags: no transfer is timed, so tests must find them."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from failslow.detect.detector import Detector
from failslow.measure.step import TRAFFIC_ROW, Clock, Communicator, HardwareResult, Step
from failslow.topology.layout import Topology
from tests.detect.simulator import Job, links_of

NVLINK_MS, NETWORK_MS = 0.18, 1.4


class NcclJob(Job):
    """A link in `slow_links` is three times as slow in a test."""

    def __init__(self, topology, ranks_per_node=8, probe=True, **options):
        super().__init__(topology, **options)
        self.clock, self.ranks_per_node = Clock.ENQUEUE, ranks_per_node
        self.detector = Detector(topology, True, ranks_per_node)
        self.flukes = lambda: ()
        if not probe:
            self.edit = lambda step: replace(step, traffic=None, communicators={})

    def run_test(self, test):
        flukes, times = self.flukes(), {}
        for pair in test.pairs:
            nodes = {self.plan.slot_of(rank) // self.ranks_per_node for rank in pair}
            ms = (NVLINK_MS if len(nodes) == 1 else NETWORK_MS) * self.random.uniform(0.98, 1.02)
            times[pair] = ms * (3 if self.delay(*pair) or pair in flukes else 1)
        return HardwareResult(super().run_test(test).matmul_ms, times, 64 << 20)


def stretched(job, factor):
    job.edit = lambda step: replace(step, time_ms=step.time_ms * factor)


@pytest.mark.parametrize("probe", [True, False], ids=["probe", "no probe"])
@pytest.mark.parametrize(
    ("topology", "ranks_per_node"),
    [
        (Topology(dp=2), 2),
        (Topology(pp=2), 1),
        (Topology(pp=4), 1),
        (Topology(dp=8), 8),
        (Topology(tp=2, pp=2), 2),
        (Topology(tp=4, pp=2, dp=4), 8),
    ],
    ids=str,
)
def test_a_slow_link_is_named_and_its_recovery_seen(topology, ranks_per_node, probe):
    job = NcclJob(topology, ranks_per_node, probe, spikes=0.002)
    links = links_of(topology)
    assert job.run(30) == []
    for link in (links[0], links[-1]):
        first_step = job.step + 1
        job.slow_a_link(*link, 1.4)
        job.run(20)
        [episode] = job.detector.open_episodes
        assert (episode.cause, episode.ranks) == ("link", link)
        assert episode.first_step == pytest.approx(first_step, abs=1)
        assert f"ranks {link[0]} and {link[1]} exchanged 64 MiB" in episode.evidence[0]
        assert job.run(50) == []
        job.slow_links = {}
        job.run(20)
        assert job.named() == []


def test_the_only_network_between_two_nodes_is_judged_by_its_own_past():
    job = NcclJob(Topology(tp=4, dp=2), ranks_per_node=4)
    job.run(30)
    job.slow_links = {frozenset((rank, rank + 4)): 100 for rank in range(4)}
    job.run(20)
    assert job.named() == [("link", tuple(range(8)))]
    assert "when healthy" in job.events[-1].evidence[0]
    assert job.run(100) == []


@pytest.mark.parametrize(
    ("topology", "holds"),
    [(Topology(dp=2), 1), (Topology(tp=8), 0), (Topology(tp=8, dp=4), 0)],
    ids=str,
)
def test_a_healthy_job_is_held_once_and_only_if_its_links_have_no_peers(topology, holds):
    job = NcclJob(topology)
    job.run(200)
    assert len(job.tests) == holds


def test_a_link_that_the_job_has_moved_off_is_retested_alone_until_it_recovers():
    job = NcclJob(Topology(pp=2, dp=2))
    job.run(30)
    job.slow_a_link(0, 1, 1.5)
    job.run(20)
    job.replan(placement=(0, 2, 3, 1))
    job.run(100)
    assert job.named() == [("link", (0, 3))]
    assert job.tests[-1].pairs == ((0, 3),)
    job.slow_links = {}
    job.run(41)
    assert job.named() == []


def test_a_link_that_is_slower_by_design_is_blamed_for_one_slowdown_at_most():
    job = NcclJob(Topology(dp=8), spikes=0)
    job.flukes = lambda: [(3, 4)]
    for factor in (1, 1.5, 1, 1.5):
        stretched(job, factor)
        job.run(40)
    assert job.named() == [("unknown", ())]


def test_a_slow_rank_is_named_without_a_test():
    job = NcclJob(Topology(dp=8))
    job.run(30)
    job.slow[5] = 1.5
    job.run(60)
    assert (job.named(), job.tests) == ([("compute", (5,))], [])


@pytest.mark.parametrize("fluke", [False, True])
def test_tests_that_find_nothing_or_disagree_become_ever_rarer(fluke):
    job = NcclJob(Topology(dp=8), spikes=0)
    job.flukes = lambda: [(len(job.tests) % 7, len(job.tests) % 7 + 1)] if fluke else []
    job.run(30)
    stretched(job, 1.5)
    job.run(700)
    assert {(episode.cause, episode.ranks) for episode in job.events} == {("unknown", ())}
    assert len(job.tests) == 5 * (1 + fluke)


def test_a_job_whose_transfers_are_timed_has_no_link_tests():
    job = Job(Topology(dp=2))
    job.run(30)
    stretched(job, 1.5)
    job.run(100)
    assert (job.named(), job.tests) == ([("unknown", ())], [])


def pairs_to_test(topology, groups=()):
    """The pairs that are tested in a slowdown. `groups` holds ranks, bytes and a row's peer."""
    communicators = {key: Communicator(ranks, "other") for key, (ranks, *_) in enumerate(groups)}
    rows = [
        (rank, key, peer, Clock.ENQUEUE, 1, nbytes, 0.01, 0.01)
        for key, (ranks, nbytes, peer) in enumerate(groups)
        for rank in ranks
    ]
    detector, traffic = Detector(topology, True, 8), np.array(rows, TRAFFIC_ROW)
    for step in range(45):
        time_ms = 100 if step < 30 else 150
        detector.observe(Step(step, time_ms, traffic=traffic, communicators=communicators))
        if (test := detector.take_test()) and step > 30:
            return set(test.pairs)
    raise AssertionError("No test was asked for")


def test_expert_groups_are_tested_all_to_all_and_groups_that_only_share_scalars_are_not():
    experts = (0, 2, 4, 6, 8, 10, 12, 14)
    groups = [(experts, 1 << 28, 1), (tuple(range(16)), 8, -1)]
    assert pairs_to_test(Topology(dp=16), groups) == set(combinations(experts, 2))


@pytest.mark.parametrize("topology", [Topology(tp=8, pp=8, dp=64), Topology(dp=4096)], ids=str)
def test_every_network_card_among_thousands_is_tested_in_a_few_rounds(topology):
    pairs = pairs_to_test(topology)
    assert max(Counter(rank for pair in pairs for rank in pair).values()) <= 6
    assert {rank for a, b in pairs if a // 8 != b // 8 for rank in (a, b)} == set(range(4096))


def test_one_slow_link_among_a_thousand_ranks():
    job = NcclJob(Topology(tp=8, pp=4, dp=32), spikes=0)
    job.run(14)
    job.slow_a_link(520, 776, 1.5)
    job.run(20)
    assert job.named() == [("link", (520, 776))]
    assert len(job.tests[0].pairs) < 3 * 1024
