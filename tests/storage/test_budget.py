"""What the budget admits, at real sizes and at random ones."""

import random

import pytest

from failslow.storage import budget
from failslow.storage.budget import FULL, LOCAL, NONE, ONE_COPY, QUICK_COPIES, NodeMemory

GB, IN_USE = 10**9, 100


def cluster(billions, nodes, host, folder):
    state = 14 * billions * GB // nodes
    return [NodeMemory(state, state, state, (host - IN_USE) * GB, folder * GB)] * nodes


@pytest.mark.parametrize(
    ("billions", "nodes", "host", "folder", "expected"),
    [
        (8, 1, 1000, 500, LOCAL),
        (8, 1, 1000, 275, LOCAL),
        (8, 2, 1000, 500, FULL),
        (70, 5, 1000, 1000, LOCAL),
        (70, 5, 2000, 2000, FULL),
        (70, 8, 1000, 1000, ONE_COPY),
        (70, 8, 1000, 500, LOCAL),
        (70, 8, 2000, 773, FULL),
        (70, 32, 1000, 275, FULL),
        (671, 32, 1000, 1000, NONE),
        (671, 32, 2000, 2000, ONE_COPY),
        (671, 128, 1000, 500, FULL),
    ],
)
def test_real_sizes(billions, nodes, host, folder, expected):
    memories = cluster(billions, nodes, host, folder)
    verdict = budget.allot(memories)
    assert verdict.allotment == expected
    assert bool(verdict.shortage) == (expected != FULL and nodes > 1)
    assert budget.needed(memories, 0, expected) + memories[0].save < memories[0].free


def test_a_state_that_other_nodes_hold_too_needs_no_place_for_slow_copies():
    node = NodeMemory(state=100 * GB, unique=10**6, save=0, free=900 * GB, folder=900 * GB)
    assert budget.allot([node] * 4) == (QUICK_COPIES, "")


def test_whatever_is_admitted_leaves_every_node_room_for_its_save():
    seen = set()
    for seed in range(2000):
        chance, nodes = random.Random(seed), []
        for _ in range(chance.randint(1, 4)):
            state = chance.randint(1, 200) * GB
            sizes = (chance.randint(0, state), chance.choice([0, state]))
            nodes.append(NodeMemory(state, *sizes, *(chance.randint(200, 2000) * GB for _ in "ab")))
        own, copies = allotment = budget.allot(nodes).allotment
        seen.add(allotment)
        for index, node in enumerate(nodes if own else ()):
            taken = own * node.state + copies * nodes[index - 1].unique
            assert taken + node.save < node.free and taken < node.folder
        richer = [node._replace(free=2 * node.free, folder=2 * node.folder) for node in nodes]
        assert budget.allot(richer).allotment >= allotment
    assert seen >= {FULL, ONE_COPY, LOCAL, NONE}
