"""What a rank takes for a fault in its numbers."""

import math
from types import SimpleNamespace

import pytest
import torch

from megatron_patches.training.divergence import DivergenceGuard
from megatron_patches.training.trainer import Built, StepResult


class Diverged(Exception):
    pass


def hold_still(step, reason, local):
    raise Diverged(step, reason)


def result(loss, norm, skipped):
    return StepResult(loss, norm, skipped, 8, 16, bool)


@pytest.fixture
def parts():
    model = torch.nn.Linear(2, 2).bfloat16()
    model.register_buffer("mask", torch.tensor([-math.inf]))
    adam = torch.optim.Adam(model.parameters())
    model(torch.ones(2, dtype=torch.bfloat16)).sum().backward()
    adam.step()
    session, optimizer = SimpleNamespace(diverged=hold_still), SimpleNamespace(optimizer=adam)
    return DivergenceGuard(session), Built([model], optimizer, None), adam


@pytest.mark.parametrize(
    ("loss", "norm", "word"), [(math.nan, 1, "loss"), (-math.inf, 1, "loss"), (2, math.inf, "norm")]
)
def test_a_step_that_was_applied_must_be_finite(parts, loss, norm, word):
    with pytest.raises(Diverged, match=word):
        parts[0].check_step(7, result(loss, norm, False))


def test_skipped_steps_are_no_fault_unless_the_loss_stays_bad(parts):
    guard = parts[0]
    assert [guard.check_step(step, result(2.0, math.inf, True)) for step in range(50)] == [2.0] * 50
    assert [guard.check_step(step, result(math.nan, None, True)) for step in range(19)] == [
        None
    ] * 19
    with pytest.raises(Diverged):
        guard.check_step(20, result(math.nan, None, True))


@pytest.mark.parametrize("where", ["weight", "moment"])
def test_weights_and_moments_are_checked_but_not_masks(parts, where):
    guard, built, adam = parts
    (model,) = built.chunks
    guard.check_state(1, built)
    (model.weight.data if where == "weight" else adam.state[model.bias]["exp_avg_sq"])[0] = math.nan
    with pytest.raises(Diverged):
        guard.check_state(2, built)
