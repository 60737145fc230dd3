import pytest

from failslow.detect.hardware import judge, preflight_test, suspect_test
from failslow.layout import Layout
from failslow.measure import HardwareResult


@pytest.mark.parametrize("layout", [Layout(dp=2), Layout(pp=4), Layout(tp=8, pp=4, dp=64)])
def test_preflight_reaches_every_rank_with_few_pairs(layout):
    test = preflight_test(layout)
    assert test.ranks == tuple(range(layout.world_size))
    assert {rank for pair in test.pairs for rank in pair} == set(test.ranks)
    assert len(set(test.pairs)) == len(test.pairs) <= 3 * layout.world_size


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
