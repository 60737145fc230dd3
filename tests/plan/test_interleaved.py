"""The model of the interleaved schedule, and the search under it."""

from dataclasses import replace

import numpy as np
import pytest

from failslow.plan import search
from failslow.plan.costs import Costs, Limits
from failslow.plan.interleaved import Schedule, in_flight, interleaved_ms
from failslow.plan.memory import Memory
from failslow.plan.workload import Workload
from failslow.topology.layout import Topology
from failslow.topology.split import Plan, ShiftLimits, even_split
from tests.plan.schedules import order, run_schedule
from tests.plan.simulator import compositions

SCHEDULES = [Schedule(2, 2, 2), Schedule(4, 3, 4), Schedule(3, 2, 5)]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_the_time_is_that_of_an_event_simulation(schedule):
    stages, chunks, group = schedule
    forward = np.random.default_rng(stages).lognormal(0, 0.4, (stages * chunks, 6))
    times = interleaved_ms(schedule, forward, 2 * forward, 12 * group)
    for count in filter(ShiftLimits(1, stages, group).allows, range(12 * group + 1)):
        expected = [run_schedule(f, 2 * f, count, stages, group) for f in forward.T]
        exact = count % group == 0 and count <= 4 * group
        np.testing.assert_allclose(times[count - 1], expected, rtol=1e-9 if exact else 0.05)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_the_activations_in_flight_are_those_of_the_order_of_passes(schedule):
    stages, chunks, group = schedule
    for stage in range(stages):
        layers = np.random.default_rng(stage).integers(1, 9, chunks)
        passes = order(stage, stages, chunks, 8 * group, group)
        held = np.cumsum([layers[c // stages] * (1 if k == "F" else -1) for k, _, c in passes])
        assert (in_flight(schedule, stage) @ layers).max() == held.max()


def random_case(seed, stages, replicas, layers, each):
    random, shape = np.random.default_rng(seed), (stages, replicas)
    slow = np.where(random.random(shape) < 0.3, random.uniform(1, 3, shape), 1)
    ends, zeros = np.zeros(shape), np.zeros(shape)
    ends[-1] = random.uniform(0, 4)
    weights = random.choice([1.0, 2.5], layers) if seed % 2 else None
    rules = ShiftLimits(1, stages, stages)
    costs = Costs(slow, ends * slow, zeros, zeros, 1 / 3, weights, 2, rules)
    plan = Plan(even_split(layers, 2 * stages), (each,) * replicas)
    return costs, Limits(np.full(stages, layers), np.full(replicas, 1000)), plan


def by_events(costs, plan):
    weights = np.ones(sum(plan.layers)) if costs.layer_weights is None else costs.layer_weights
    loads = [part.sum() for part in np.split(weights, np.cumsum(plan.layers)[:-1])]
    work = np.tile(costs.layer_ms, (2, 1)).T * loads
    work[:, -1] += costs.end_ms[-1]
    return max(
        run_schedule(ms / 3, ms * 2 / 3, count, costs.stages)
        for ms, count in zip(work, plan.micro_batches, strict=True)
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_search_equals_exhaustive_search(seed):
    costs, limits, plan = random_case(seed, 2, 2, 8, 4)
    plans = [Plan(split, (n, 8 - n)) for split in compositions(8, 4) for n in (2, 4, 6)]
    found = search.best_plan(costs, limits, plan)
    assert found in plans
    assert by_events(costs, found) == pytest.approx(min(by_events(costs, p) for p in plans))


@pytest.mark.parametrize("empty", [False, True])
def test_the_search_for_large_jobs_is_close_to_enumeration(monkeypatch, empty):
    cases = [random_case(seed, 3, 1 + seed % 2, 15, 6) for seed in range(12)]
    if empty:
        cases = [(*case[:2], replace(case[2], layers=(3, 3, 3, 3, 3, 0))) for case in cases]

    def times():
        plans = [(case[0], search.best_plan(*case)) for case in cases]
        assert all((plan.layers[-1] == 0) == empty for _, plan in plans)
        return np.array([by_events(*each) for each in plans])

    best = times()
    monkeypatch.setattr(search, "ENUMERATION_BUDGET", 0)
    excess = times() / best - 1
    assert excess.mean() < 0.01
    assert excess.max() < 0.03


def limits_with_room(workload, plan, free_mb):
    memory, slots = Memory(workload), np.arange(2)
    memory.observe(plan, slots, np.full(2, 1000.0), np.full(2, free_mb))
    return memory.limits(plan, slots)


def test_a_full_stage_moves_no_layers_into_the_chunk_that_holds_most_activations():
    workload, plan = Workload(Topology(pp=2, chunks=2)), Plan((3, 3, 3, 3), (8,))
    assert not limits_with_room(workload, plan, 50).allow((5, 3, 1, 3), (8,))
    assert limits_with_room(workload, plan, 1000).allow((5, 3, 1, 3), (8,))


def test_a_stage_needs_more_room_for_a_layer_with_experts():
    plan = Plan((6, 6), (8,))
    for expert_layers, fits in (((5, 6), False), ((5, 7), True)):
        kinds = tuple("*E" if layer in expert_layers else "*-" for layer in range(12))
        workload = Workload(Topology(pp=2), layer_kinds=kinds)
        assert limits_with_room(workload, plan, 300).allow((7, 5), (8,)) == fits
