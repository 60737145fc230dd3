"""The controller asks for no shift that the workers would ignore, and reports none."""

import collections
import itertools
import math
from dataclasses import replace

import pytest

from failslow.control.changes.preparation import check
from failslow.errors import Refusal
from failslow.protocol.capabilities import Capabilities, TrainerInfo
from failslow.protocol.requests import Request
from failslow.topology.layout import Topology
from failslow.topology.split import Plan, ShiftLimits
from tests.simulator.world import World

EVEN = (4, 4)


def ask(counts, limits, action="rebalance"):
    plan = Plan((4, 4), (sum(counts) // len(counts),) * len(counts))
    topology = Topology(pp=2, dp=len(counts))
    info = TrainerInfo(topology=topology, capabilities=Capabilities(), shift_limits=limits)
    check(Request(action=action, change=Plan(micro_batches=counts)), plan, info)


@pytest.mark.parametrize("action", ["rebalance", "repartition"])
@pytest.mark.parametrize(
    ("limits", "bad", "cause", "nearest"),
    [
        (ShiftLimits(together=2), (4, 5, 2, 1), "replicas 0 to 1 share experts", "5,5,1,1"),
        (ShiftLimits(least=8, group=8), (71, 57), "groups of 8, with none left", "72,56"),
        (ShiftLimits(least=2, group=3), (14, 2), "replica 1 would have 2", "11,5"),
        (ShiftLimits(least=2, group=3), (9, 7), "with 2 or more left", "8,8"),
        (ShiftLimits(2, 2, 2), (5, 5, 3, 3), "replica 0 would have 5", "6,6,2,2"),
        (ShiftLimits(1, 8, 8), (1, 1, 31, 31), "replica 0 would have 1", "8,8,24,24"),
    ],
)
def test_counts_beyond_the_limits_are_refused_with_counts_that_work(
    limits, bad, cause, nearest, action
):
    with pytest.raises(Refusal, match=f"{cause}.* that work are {nearest}$"):
        ask(bad, limits, action)
    ask(tuple(map(int, nearest.split(","))), limits, action)


@pytest.mark.parametrize(("least", "group"), [(1, 1), (2, 2), (2, 3), (3, 4), (3, 7)])
@pytest.mark.parametrize("replicas", [2, 3])
def test_the_nearest_counts_against_a_search_of_all(least, group, replicas):
    limits = ShiftLimits(1, least, group)
    by_sum = collections.defaultdict(list)
    for counts in itertools.product(range(1, 24), repeat=replicas):
        by_sum[sum(counts)].append(counts)
    for total in range(replicas, 25):
        good = [counts for counts in by_sum[total] if not limits.problem(counts)]
        for counts in by_sum[total]:
            nearest = limits.nearest(counts)
            assert nearest in (good or [()])
            if good and (replicas == 2 or counts in good):
                assert math.dist(nearest, counts) == min(math.dist(each, counts) for each in good)


class Limited(World):
    """Its workers run even shares whatever they are told."""

    def __init__(self, seed, faults=(), **limits):
        self.limits, self.reported = ShiftLimits(**limits), set()
        super().__init__(seed, faults)

    def delay(self):
        return 0

    def trainer_info(self, launch):
        info = super().trainer_info(launch)
        plan = replace(info.plan, micro_batches=EVEN)
        return info.model_copy(update={"plan": plan, "shift_limits": self.limits})

    def step_finished(self, step):
        self.reported.add(step.plan.micro_batches)


class Meeting(World):
    """Its first step rules out shifts. As from a real node, the status follows the summary."""

    def delay(self):
        return 0

    def step_finished(self, step):
        self.last_reported = step.plan.micro_batches
        run = self._runs[step.generation]
        capabilities = run.info.capabilities.refined({"rebalance": "replicas meet"}, True)
        plan = replace(run.info.plan, micro_batches=EVEN)
        run.info = run.info.model_copy(update={"capabilities": capabilities, "plan": plan})

    def shift(self):
        self._ask("rebalance", change=Plan(micro_batches=(6, 2)))


@pytest.mark.parametrize("seed", range(4))
def test_a_saved_shift_beyond_the_limits_is_dropped(seed):
    world = Limited(seed, least=2, group=2)
    state = world.controller.state
    state.plans.current = replace(state.plans.current, micro_batches=(5, 3))
    world.run()
    assert world.reported == {EVEN} and state.plans.current.micro_batches == EVEN


@pytest.mark.parametrize("second", range(2, 11))
def test_a_shift_is_refused_whether_asked_before_or_after_the_step_that_rules_it_out(second):
    world = Meeting(second, [(second, "shift")]).run()
    ((refusal,),) = world.answers.values()
    assert "replicas meet" in refusal
    assert world.last_reported == world.controller.state.plans.current.micro_batches == EVEN


@pytest.mark.parametrize("seed", range(4))
def test_a_saved_shift_that_the_first_step_rules_out_is_dropped(seed):
    world = Meeting(seed, [])
    state = world.controller.state
    state.plans.current = replace(state.plans.current, micro_batches=(6, 2))
    world.run()
    assert world.last_reported == state.plans.current.micro_batches == EVEN
