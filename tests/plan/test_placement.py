import numpy as np
import pytest

from failslow.plan.links import exchanges
from failslow.plan.placement import best_placement
from failslow.topology.layout import Topology
from failslow.topology.split import Plan
from tests.plan.simulator import Job


def place(topology, per_node, link, step=None, needs=None):
    unknown = np.full(topology.world_size, np.nan)
    volume = exchanges(topology, step)
    return best_placement(topology, per_node, Plan(), [link], volume, needs or (unknown, unknown))


@pytest.mark.parametrize("measured", [True, False])
@pytest.mark.parametrize(
    ("topology", "link"),
    [
        (Topology(1, 2, 2), (0, 1)),
        (Topology(1, 2, 2), (1, 3)),
        (Topology(dp=4), (3, 0)),
        (Topology(pp=4), (1, 2)),
        (Topology(2, 2, 1), (0, 2)),
    ],
)
def test_on_one_node_the_link_is_left_idle(topology, link, measured):
    step = Job(topology).measure() if measured else None
    found = place(topology, 4, link, step)
    assert sorted(found.plan.placement) == [0, 1, 2, 3]
    assert tuple(sorted(map(found.plan.rank_in, link))) not in exchanges(topology, step)
    assert found.load_share == 0


def test_between_two_nodes_the_link_gets_pipeline_traffic():
    topology = Topology(1, 2, 2)
    plan = Plan(placement=(0, 2, 1, 3))
    unknown = np.full(4, np.nan)
    found = best_placement(
        topology, 2, plan, [(0, 2)], exchanges(topology, None), (unknown, unknown)
    )
    nodes = [found.plan.slot_of(rank) // 2 for rank in range(4)]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    assert 0 < found.load_share < 0.1


@pytest.mark.parametrize(
    ("topology", "per_node"), [(Topology(2, 2, 4), 4), (Topology(4, 4, 16), 8)]
)
def test_tensor_groups_stay_within_a_node(topology, per_node):
    found = place(topology, per_node, (per_node - topology.tp, per_node))
    slots = np.array(found.plan.placement)
    assert sorted(slots) == list(range(topology.world_size))
    assert not np.ptp(slots.reshape(-1, topology.tp) // per_node, axis=1).any()
    assert found.load_share < 0.1


@pytest.mark.parametrize(
    "topology", [Topology(dp=2), Topology(dp=3), Topology(pp=2), Topology(2, 2, 1)]
)
def test_a_link_that_cannot_be_avoided(topology):
    assert place(topology, 4, (0, 1)) is None


def test_no_rank_moves_to_a_slot_too_small_for_it():
    needs = np.array([10.0, 10, 5, 5]), np.array([11.0, 11, 6, 6])
    assert place(Topology(1, 2, 2), 4, (0, 1), needs=needs) is None
