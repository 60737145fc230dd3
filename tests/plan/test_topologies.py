"""Virtual stages and context parallelism."""

from dataclasses import replace

import pytest

from failslow.topology.layout import Topology
from tests.plan.simulator import Job

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize("topology", [Topology(cp=2, pp=2), Topology(2, 2, 2, 2)], ids=str)
def test_context_parallel_ranks_run_at_the_pace_of_the_slowest(topology):
    job = Job(topology, layers=12, micro_batches=12).run(12)
    job.slow = {3: 2}
    job.run(30)
    assert job.true_ms() <= 1.025 * job.best_ms()
    assert job.moves[-1].predicted_ms == pytest.approx(job.true_ms(), rel=0.02)
    job.slow = {}
    assert job.run(60).plan == job.healthy_plan


@pytest.mark.parametrize("cp", [1, 2])
def test_virtual_stages_keep_their_split_while_micro_batches_move(cp):
    job = Job(Topology(pp=2, dp=2, cp=cp, chunks=2))
    job.plan = job.healthy_plan = replace(job.plan, layers=(2, 4, 5, 5))
    job.run(12).slow = {1: 2}
    (move,) = job.run(60).moves
    assert (move.action, move.plan.layers) == ("rebalance", (2, 4, 5, 5))
    assert move.predicted_ms == pytest.approx(job.true_ms(), rel=0.02)
    job.slow = {}
    assert job.run(60).plan == job.healthy_plan


def test_context_parallel_ranks_leave_a_slow_link_together():
    job = Job(Topology(cp=2, dp=4), ranks_per_node=8).run(12)
    job.slow_link = (0, 2)
    (move,) = job.run(60).moves
    assert job.true_ms() == pytest.approx(job.healthy_ms)
    assert all(move.plan.slot_of(r) // 2 == move.plan.slot_of(r + 1) // 2 for r in (0, 2, 4, 6))
