import numpy as np
import pytest

from failslow.measure.cost import device_cost
from failslow.measure.slowness import rank_slowness
from failslow.measure.step import Step, rank_rows
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

PLAN = Plan((1, 2, 3, 4), (2, 1))
LIVE = Topology(pp=2, dp=2, cp=2, chunks=2)


def step_with(**columns):
    rows = rank_rows(8)
    for name, values in columns.items():
        rows[name] = values
    return Step(1, 100.0, plan=PLAN, ranks=rows)


def test_a_cost_is_for_one_layer_and_micro_batch_and_the_report_shows_the_same():
    step = step_with(layer_ms=[8, 8, 4, 12, 12, 12, 6, 6], compute_ms=50)
    cost = device_cost(step, step.ranks, LIVE)
    assert cost.in_layers
    assert cost.ms.tolist() == rank_slowness(step, LIVE)[1].tolist() == [1, 1, 1, 3, 1, 1, 1, 1]


def test_a_log_gives_a_split_that_is_longer_than_its_pipeline():
    step = step_with(layer_ms=[8, 8, 4, 12, 12, 12, 6, 6])
    assert rank_slowness(step, Topology(2, 2, 2))[1].tolist() == [1, 1, 1, 3, 1, 1, 1, 1]


def test_layer_times_are_not_mixed_with_whole_passes():
    step = step_with(layer_ms=[np.nan, *[1] * 7], compute_ms=[8, 8, 4, 4, 12, 12, 6, np.nan])
    cost = device_cost(step, step.ranks, LIVE)
    assert not cost.in_layers
    assert cost.ms == pytest.approx([*[1] * 7, np.nan], nan_ok=True)


def test_a_cost_per_token_leaves_out_longer_samples():
    step = step_with(layer_ms=[8, 8, 8, 8, 12, 12, 12, 12], tokens=2)
    assert device_cost(step, step.ranks, LIVE, per_token=True).ms.tolist() == [1] * 8
