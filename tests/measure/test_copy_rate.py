"""The rate of copies against a made-up network, on which training leaves some of the bandwidth."""

import random
import statistics

import pytest

from failslow.measure.copy_rate import LEAST_RATE, CopyRate

LINK = 12.5e9


def run(seed, left, noise, size=124e9, steps=4000):
    """Returns the rates and the costs of the later steps. What goes beyond `left` delays a step."""
    chance, finder, unsent, seen = random.Random(seed), CopyRate(), 0.0, []
    for step in range(steps):
        if unsent <= 0 and step % 2 == 0 and not finder.resting:
            unsent = size
        rate = min(finder.rate, LINK) if unsent > 0 else 0
        cost = max(0, rate - left) / LINK
        unsent -= rate * 5
        finder.add(5000 * (1 + cost) * chance.gauss(1, noise), rate)
        seen.append((min(finder.rate, LINK), cost))
    return map(statistics.mean, zip(*seen[steps // 2 :], strict=True))


@pytest.mark.parametrize("noise", [0.002, 0.01])
@pytest.mark.parametrize("left", [2e8, 1e9, 5e9])
def test_it_takes_what_training_leaves_at_under_one_percent(left, noise):
    rates, costs = zip(*(run(seed, left, noise) for seed in range(5)), strict=True)
    assert min(rates) > left / 2 and statistics.mean(costs) < 0.01


def test_an_idle_network_is_used_nearly_in_full():
    assert all(next(run(seed, LINK, 0.01)) > 0.8 * LINK for seed in range(5))


def test_copies_go_on_however_much_they_cost():
    finder = CopyRate()
    for step in range(2000):
        finder.add(*((2000, finder.rate) if step % 2 else (1000, 0)))
    assert finder.rate == LEAST_RATE
