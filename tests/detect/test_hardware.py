import pytest

from failslow.detect.hardware import judge, preflight_test, suspect_test
from failslow.measure.step import HardwareResult
from failslow.topology.layout import Topology
from tests.detect.simulator import Job


@pytest.mark.parametrize("topology", [Topology(dp=2), Topology(pp=4), Topology(tp=8, pp=4, dp=64)])
def test_preflight_reaches_every_rank_with_few_pairs(topology):
    test = preflight_test(topology)
    assert test.ranks == tuple(range(topology.world_size))
    assert {rank for pair in test.pairs for rank in pair} == set(test.ranks)
    assert len(set(test.pairs)) == len(test.pairs) <= 3 * topology.world_size


def test_suspects_come_with_references():
    test = suspect_test(64, [5], [(8, 16)])
    assert 5 in test.ranks and len(test.ranks) == 4
    assert [high - low for low, high in test.pairs] == [8] * 4


def test_outliers_are_named_with_their_numbers():
    result = HardwareResult(
        {0: 10, 1: 10.4, 2: 15, 3: 9.9}, {(0, 1): 4, (1, 2): 4.4, (2, 3): 30}, 2**20
    )
    verdict = judge(result)
    assert verdict[:2] == ((2,), ((2, 3),))
    assert "15.0 ms" in verdict.evidence[0] and "1 MiB in 30.0 ms" in verdict.evidence[1]


def test_jitter_and_lone_measurements_are_no_verdict():
    assert judge(HardwareResult({0: 99}, {(0, 1): 0.1, (1, 2): 0.4}, 1)) == ((), (), ())


def test_links_between_nodes_are_not_held_to_those_inside_one():
    times = {(rank, rank + 1): 10 if rank % 4 == 3 else 1 for rank in range(15)}
    result = HardwareResult({}, times | {(7, 8): 40}, 1)
    assert judge(result, ranks_per_node=4).slow_pairs == ((7, 8),)


def test_an_nvlink_that_is_three_times_slower_fails():
    times = {(0, 1): 0.18, (1, 2): 0.19, (2, 3): 0.54, (0, 3): 0.18}
    verdict = judge(HardwareResult({}, times, 64 << 20))
    assert verdict.slow_pairs == ((2, 3),)
    assert "0.54 ms, against 0.18 ms" in verdict.evidence[0]


def test_slow_memory_fails_a_rank_that_multiplies_as_fast_as_the_others():
    result = HardwareResult(dict.fromkeys(range(4), 20), {}, 1, {0: 18, 1: 27, 2: 18.2, 3: 17.9})
    verdict = judge(result)
    assert verdict.slow_ranks == (1,)
    assert "rank 1 copied memory in 27.0 ms" in verdict.evidence[0]


def test_suspects_with_no_room_for_a_test_are_still_named():
    job = Job(Topology(tp=2, dp=2))
    job.run_test = lambda test: HardwareResult({}, {}, 1)
    job.run(12)
    job.slow = {2: 2, 3: 2}
    job.run(20)
    assert job.named() == [("compute", (2, 3))]
