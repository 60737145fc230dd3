import numpy as np
import pytest

from failslow.plan.links import exchanges
from failslow.plan.placement import best_placement
from failslow.topology.layout import Layout, Plan
from tests.plan.simulator import Job


def place(layout, per_node, link, step=None, needs=None):
    unknown = np.full(layout.world_size, np.nan)
    volume = exchanges(layout, step)
    return best_placement(layout, per_node, Plan(), [link], volume, needs or (unknown, unknown))


@pytest.mark.parametrize("measured", [True, False])
@pytest.mark.parametrize(
    ("layout", "link"),
    [
        (Layout(1, 2, 2), (0, 1)),
        (Layout(1, 2, 2), (1, 3)),
        (Layout(dp=4), (3, 0)),
        (Layout(pp=4), (1, 2)),
        (Layout(2, 2, 1), (0, 2)),
    ],
)
def test_on_one_node_the_link_is_left_idle(layout, link, measured):
    step = Job(layout).measure() if measured else None
    found = place(layout, 4, link, step)
    assert sorted(found.plan.placement) == [0, 1, 2, 3]
    assert tuple(sorted(map(found.plan.rank_in, link))) not in exchanges(layout, step)
    assert found.load_share == 0


def test_between_two_nodes_the_link_gets_pipeline_traffic():
    layout = Layout(1, 2, 2)
    plan = Plan(placement=(0, 2, 1, 3))
    unknown = np.full(4, np.nan)
    found = best_placement(layout, 2, plan, [(0, 2)], exchanges(layout, None), (unknown, unknown))
    nodes = [found.plan.slot_of(rank) // 2 for rank in range(4)]
    assert nodes[0] == nodes[1] != nodes[2] == nodes[3]
    assert 0 < found.load_share < 0.1


@pytest.mark.parametrize(("layout", "per_node"), [(Layout(2, 2, 4), 4), (Layout(4, 4, 16), 8)])
def test_tensor_groups_stay_within_a_node(layout, per_node):
    found = place(layout, per_node, (per_node - layout.tp, per_node))
    slots = np.array(found.plan.placement)
    assert sorted(slots) == list(range(layout.world_size))
    assert not np.ptp(slots.reshape(-1, layout.tp) // per_node, axis=1).any()
    assert found.load_share < 0.1


@pytest.mark.parametrize("layout", [Layout(dp=2), Layout(dp=3), Layout(pp=2), Layout(2, 2, 1)])
def test_a_link_that_cannot_be_avoided(layout):
    assert place(layout, 4, (0, 1)) is None


def test_no_rank_moves_to_a_slot_too_small_for_it():
    needs = np.array([10.0, 10, 5, 5]), np.array([11.0, 11, 6, 6])
    assert place(Layout(1, 2, 2), 4, (0, 1), needs=needs) is None
