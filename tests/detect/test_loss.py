import math

import numpy as np
import pytest

from failslow.detect.loss import SpikeWatch

STEPS = np.arange(1, 3001)
FALLING = 2 + 9 / STEPS**0.4


def warned_at(losses, steps=STEPS):
    watch = SpikeWatch()
    return [int(step) for step, loss in zip(steps, losses, strict=False) if watch.add(step, loss)]


def noisy(deviation, seed=0):
    return FALLING * (1 + deviation * np.random.default_rng(seed).standard_normal(len(STEPS)))


@pytest.mark.parametrize(
    "curve",
    [
        lambda random: FALLING * (1 + 0.01 * random.standard_normal(len(STEPS))),
        lambda random: FALLING * (1 + 0.2 * random.standard_normal(len(STEPS))),
        lambda random: FALLING * random.lognormal(0, 1, len(STEPS)),
        lambda random: FALLING * random.exponential(1, len(STEPS)),
        lambda random: random.standard_normal(len(STEPS)),
        lambda random: FALLING - 9 + 0.1 * random.standard_normal(len(STEPS)),
        lambda random: 0.7 ** (STEPS // 300) * (1 + STEPS % 300 / 1000),
        lambda random: np.zeros(len(STEPS)),
    ],
    ids=["smooth", "noisy", "long tail", "one sample", "about 0", "negative", "epochs", "zero"],
)
def test_an_ordinary_curve_has_no_spike(curve):
    for seed in range(5):
        assert warned_at(curve(np.random.default_rng(seed))) == []


def test_each_spike_is_told_once_however_long_it_lasts():
    losses = noisy(0.01)
    losses[39] *= 2
    losses[499:539] *= 1 + 2 * 0.9 ** np.arange(40)
    losses[999:1005] *= (1.5, 1.1, 2, 3, 6, 2)
    losses[1999:] *= 3
    assert warned_at(losses) == [40, 500, 1000, 2000]


def test_the_message_gives_the_step_and_both_losses():
    watch = SpikeWatch()
    assert not any(watch.add(step, 2.5) for step in range(1, 30))
    assert "from about 2.5 to 11 at step 30" in watch.add(30, 11.0)


def test_steps_that_are_made_again_do_not_warn_again():
    losses = noisy(0.01)[:200]
    losses[149] *= 3
    assert warned_at([*losses, *losses], [*STEPS[:200], *STEPS[:200]]) == [150]


def test_losses_that_are_not_finite_do_not_blind_it():
    losses = noisy(0.01)[:100]
    losses[50:53], losses[59] = (math.nan, math.inf, -math.inf), 1e308
    assert warned_at(losses) == [60]
