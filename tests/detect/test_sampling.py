"""Sampling every step while the step time is suspect, on simulated GPUs."""

from collections import deque
from dataclasses import replace
from itertools import pairwise
from statistics import median

import numpy as np
import pytest

from failslow.measure.step import Clock
from failslow.topology.layout import Topology
from tests.detect.simulator import Job


class SampledJob(Job):
    """One step in five is timed, and its times come a step late. Orders take two steps."""

    def __init__(self, seed=0, obeys=True, cost=1.0, **options):
        super().__init__(Topology(pp=2, dp=4), seed, can_test=False, **options)
        self.clock, self.edit = Clock.ENQUEUE, self._sample
        self.stretch, self.asked = 1.0, []
        self._obeys, self._cost = obeys, cost
        self._orders, self._late_rows = deque([False] * 2), None

    def _sample(self, step):
        self.asked.append(self._obeys and self.detector.sample_every_step)
        self._orders.append(self.asked[-1])
        sampled = self._orders.popleft() or step.step % 5 == 1
        rows, self._late_rows = self._late_rows, step.ranks.copy() if sampled else None
        if rows is None:
            rows = step.ranks
            rows["compute_ms"] = rows["layer_ms"] = np.nan
        time_ms = step.time_ms * self.stretch * (self._cost if sampled else 1)
        return replace(step, ranks=rows, time_ms=time_ms)

    def windows(self):
        return sum(now and not before for before, now in pairwise(self.asked))


def steps_to_name(seed, factor, obeys):
    job = SampledJob(seed, obeys)
    job.run(60 + seed % 5)
    job.slow[3] = factor
    for steps in range(1, 100):
        job.run(1)
        if ("compute", (3,)) in job.named():
            return steps
    raise AssertionError("The rank was not named")


@pytest.mark.parametrize("factor", [1.2, 2])
def test_a_slow_gpu_is_named_in_less_than_half_the_steps(factor):
    before, after = ([steps_to_name(s, factor, obeys) for s in range(10)] for obeys in (0, 1))
    print(f"{factor}x: {sorted(before)} steps with one in five sampled, {sorted(after)} on demand")
    assert median(after) <= 10 < 20 <= median(before)


def test_it_starts_after_two_slow_steps_ends_with_the_name_and_starts_again_for_a_second_fault():
    job = SampledJob(spikes=0)
    job.run(60)
    job.slow[3] = 1.5
    job.run(2)
    assert job.detector.sample_every_step and not any(job.asked)
    job.run(100)
    assert job.named() == [("compute", (3,))]
    assert job.windows() == 1 and sum(job.asked) < 12
    job.slow[6] = 3
    job.run(12)
    assert job.named() == [("compute", (3, 6))]
    assert not job.detector.sample_every_step


@pytest.mark.parametrize("cost", [1.0, 1.07, 1.2])
def test_the_cost_of_sampling_keeps_no_doubt_alive(cost):
    job = SampledJob(cost=cost, noise=0.005, spikes=0)
    job.run(100)
    job.stretch = 2
    job.run(2)
    job.stretch = 1
    job.run(200)
    assert job.windows() == 1 and sum(job.asked) < 10
    assert job.events == []


def test_a_slowdown_with_no_cause_is_not_sampled_for_ever():
    job = SampledJob(spikes=0)
    job.run(60)
    job.stretch = 1.5
    job.run(500)
    assert job.named() == [("unknown", ())]
    assert job.windows() == 1 and sum(job.asked) <= 40


def test_recurring_spikes_are_sampled_ever_more_rarely_and_hide_no_fault():
    job = SampledJob(spikes=0)
    job.run(60)
    for _ in range(50):
        for job.stretch, steps in ((2, 2), (1, 18)):
            job.run(steps)
    assert 2 <= job.windows() <= 8
    job.slow[3] = 2
    job.run(14)
    assert job.named() == [("compute", (3,))]


def test_a_healthy_job_is_hardly_ever_sampled_in_full():
    job = SampledJob(cost=1.05)
    job.run(1000)
    assert sum(job.asked) < 50
