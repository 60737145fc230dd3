"""What a rank takes for a fault in its numbers."""

import math
from types import SimpleNamespace

import pytest
import torch

from megatron_patches.runtime.divergence import DivergenceGuard


class Diverged(Exception):
    pass


def hold_still(step, reason, local):
    raise Diverged(step, reason)


@pytest.fixture
def parts():
    model = torch.nn.Linear(2, 2).bfloat16()
    model.register_buffer("mask", torch.tensor([-math.inf]))
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    adam.step()
    session, optimizer = SimpleNamespace(diverged=hold_still), SimpleNamespace(optimizer=adam)
    return DivergenceGuard(session, [model], optimizer), model, adam


@pytest.mark.parametrize(
    ("loss", "norm", "word"), [(math.nan, 1, "loss"), (-math.inf, 1, "loss"), (2, math.inf, "norm")]
)
def test_a_step_that_was_applied_must_be_finite(parts, loss, norm, word):
    with pytest.raises(Diverged, match=word):
        parts[0].check_step(7, loss, norm, False, bool)


def test_skipped_steps_are_no_fault_unless_the_loss_stays_bad(parts):
    guard = parts[0]
    assert [guard.check_step(step, 2.0, math.inf, True, bool) for step in range(50)] == [2.0] * 50
    assert [guard.check_step(step, math.nan, None, True, bool) for step in range(19)] == [None] * 19
    with pytest.raises(Diverged):
        guard.check_step(20, math.nan, None, True, bool)


@pytest.mark.parametrize("where", ["weight", "moment"])
def test_weights_and_moments_are_checked_but_not_masks(parts, where):
    guard, model, adam = parts
    guard.check_state(1)
    (model.weight.data if where == "weight" else adam.state[model.bias]["exp_avg_sq"])[0] = math.nan
    with pytest.raises(Diverged):
        guard.check_state(2)
