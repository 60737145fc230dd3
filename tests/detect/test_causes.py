"""Causes and ranks, on simulated jobs."""

from dataclasses import replace

import numpy as np
import pytest

from failslow.detect.advice import advise, describe
from failslow.measure.step import Clock
from failslow.topology.layout import Topology
from tests.detect.simulator import Job, links_of

LAYOUTS = [Topology(pp=4), Topology(dp=4), Topology(pp=2, dp=2), Topology(tp=2, pp=2)]


def blamed(job):
    return {(episode.cause, episode.ranks) for episode in job.events if episode.ranks}


def started(topology, **options):
    job = Job(topology, **options)
    assert job.run(12) == []
    return job


def edit_rows(job, edit):
    def apply(step):
        edit(step.ranks)
        return replace(
            step, time_ms=max(step.time_ms, 1.05 * float(step.ranks["compute_ms"].max()))
        )

    job.edit = apply


def stretch(rows, factors):
    rows["compute_ms"] *= factors
    rows["layer_ms"] *= factors


@pytest.mark.parametrize("seed", range(32))
def test_a_drill_is_named_and_its_end_reported(seed):
    random, topology = np.random.default_rng(seed), LAYOUTS[seed % 4]
    job = started(topology, seed=seed, noise=random.uniform(0.01, 0.05))
    factor = random.choice([1.2, 1.5, 4])
    if seed // 4 % 2:
        expected = ("compute", (int(random.integers(4)),))
        job.slow[expected[1][0]] = factor
    else:
        expected = ("link", tuple(random.choice(links_of(topology)).tolist()))
        job.slow_a_link(*expected[1], factor)
    job.run(20)
    assert job.named() == [expected]
    job.slow, job.slow_links = {}, {}
    job.run(15)
    assert job.named() == []
    assert blamed(job) == {expected}
    assert len({episode.detected_step for episode in job.events}) == 1


@pytest.mark.parametrize("topology", LAYOUTS)
def test_a_rank_that_is_slow_from_the_first_step(topology):
    job = Job(topology)
    job.slow[2] = 1.5
    job.run(15)
    [episode] = job.detector.open_episodes
    assert (episode.cause, episode.ranks, episode.first_step) == ("compute", (2,), 1)
    assert episode.slowdown > 1.2


def test_a_stage_whose_layers_are_heavier_is_tested_and_not_blamed():
    job = Job(Topology(pp=4))
    edit_rows(job, lambda rows: stretch(rows, [1, 1.5, 1, 1]))
    job.run(40)
    assert [1 in test.ranks for test in job.tests] == [True]
    assert job.named() == [("stage_imbalance", ())]
    assert not blamed(job)


def test_several_ranks_at_once():
    job = started(Topology(dp=4))
    job.slow = {0: 1.3, 3: 2}
    job.run(10)
    assert blamed(job) == {("compute", (0, 3))}
    del job.slow[3]
    job.run(8)
    assert job.named() == [("compute", (0,))]


def test_a_partner_whose_layers_include_its_waiting_is_cleared_by_a_test():
    job = started(Topology(tp=2, pp=2))
    job.slow[3] = 2
    edit_rows(job, lambda rows: stretch(rows, [1, 1, 2, 1]))
    job.run(20)
    assert blamed(job) == {("compute", (3,))}
    assert "In a test, rank 3" in " ".join(job.events[-1].evidence)


@pytest.mark.parametrize("with_layer_times", [True, False])
@pytest.mark.parametrize(
    "change", [{"layers": (2, 6)}, {"micro_batches": (4, 12), "restart": False}]
)
def test_a_slow_device_stays_known_after_work_is_moved_off_it(change, with_layer_times):
    job = Job(Topology(pp=2, dp=2))
    if not with_layer_times:
        edit_rows(job, lambda rows: rows["layer_ms"].fill(np.nan))
    job.run(12)
    healthy_plan, healthy_ms = job.plan, job.detector.healthy_ms
    job.slow[0] = 3
    job.run(10)
    job.replan(**change)
    assert job.run(80) == []
    assert job.named() == [("compute", (0,))]
    assert job.detector.healthy_ms == pytest.approx(healthy_ms, rel=0.05)
    job.slow = {}
    assert [episode.ended for episode in job.run(30)] == [True]
    job.replan(layers=healthy_plan.layers, micro_batches=healthy_plan.micro_batches)
    assert job.run(30) == []


def drift(job, steps, faults=()):
    """Each device is 1.5 times slower in every other phase, and the phases differ in length."""
    for _ in range(steps):
        phases = {slot: 1 + 0.5 * (job.step // (3 + 4 * slot) % 2) for slot in range(2)}
        job.slow = {slot: phase * dict(faults).get(slot, 1) for slot, phase in phases.items()}
        job.run(1)


def test_devices_that_all_drift_are_not_blamed_but_a_fault_beyond_that_is():
    job = Job(Topology(dp=2), spikes=0)
    drift(job, 200)
    job.events.clear()
    drift(job, 200)
    assert not [episode for episode in job.events if episode.ranks]
    drift(job, 20, {1: 3})
    assert ("compute", (1,)) in job.named()
    drift(job, 10)
    assert ("compute", (1,)) not in job.named()


def test_earlier_faults_on_every_device_are_not_taken_for_drift():
    job = Job(Topology(dp=2), spikes=0)
    for slow in ({}, {0: 2}, {}, {1: 2}, {}):
        job.slow = slow
        job.run(25)
    job.slow = {0: 1.3}
    job.run(10)
    assert job.named() == [("compute", (0,))]


def remedied_job():
    """Slow from step 41, and on another plan from step 51 to step 90."""
    job = Job(Topology(pp=2), spikes=0)
    job.run(40)
    job.slow = {1: 2}
    job.run(10)
    job.replan(layers=(6, 2))
    job.run(40)
    job.slow = {}
    return job


def test_an_episode_that_ends_after_going_back_keeps_its_steps_under_the_remedy():
    job = remedied_job()
    job.replan(layers=(4, 4))
    (ended,) = job.run(20)
    assert (ended.ended, ended.first_step, ended.last_step) == (True, 41, pytest.approx(90, abs=2))


def test_a_fault_that_returns_with_the_old_plan_is_a_new_episode():
    job = remedied_job()
    assert job.run(20)[-1].ended
    job.replan(layers=(4, 4))
    job.slow_a_link(0, 1, 2)
    job.clock = Clock.ENQUEUE
    assert [episode.first_step for episode in job.run(20)][:1] == [111]


def test_a_change_of_plan_is_no_fault():
    job = started(Topology(pp=2, dp=2))
    job.replan(layers=(1, 7))
    job.run(40)
    job.replan(micro_batches=(2, 14), restart=False)
    job.run(40)
    assert job.events == []


def test_slowness_follows_the_device_and_leaves_with_it():
    job = started(Topology(pp=2, dp=2))
    job.slow[1] = 2
    job.run(10)
    job.replan(placement=(0, 2, 1, 3))
    job.run(10)
    assert job.named() == [("compute", (2,))]
    job.replan(placement=(0, 2, 4, 3))
    job.run(20)
    assert job.named() == []


@pytest.mark.parametrize("placement", [(0, 2, 1, 3), (0, 2, 3, 1)], ids=["pipeline", "unused"])
def test_a_link_stays_known_after_ranks_move_and_ends_when_it_recovers(placement):
    job = started(Topology(pp=2, dp=2))
    job.slow_a_link(0, 1, 1.5)
    job.run(10)
    job.replan(placement=placement)
    job.run(100)
    assert job.named() == [("link", (0, placement.index(1)))]
    assert len(job.tests) <= 6
    job.slow_links = {}
    job.run(45)
    assert job.named() == []


def test_a_busy_core_is_named_through_heavy_noise():
    def contend(rows):
        rows["cpu_wait_ms"][1] = rows["compute_ms"][1] / 2

    for seed in range(10):
        job = started(Topology(dp=2), seed=seed, noise=0.2)
        job.slow[1] = 2
        edit_rows(job, contend)
        job.run(10)
        [episode] = job.detector.open_episodes
        assert (episode.cause, episode.ranks) == ("compute", (1,))
        assert "CPU contention: rank 1" in " ".join(episode.evidence)
        assert "ranks 1" not in describe(episode) and "pin it elsewhere" in advise(episode)
        assert job.run(20) == []
        job.slow, job.edit = {}, lambda step: step
        job.run(25)
        assert job.named() == []


def test_ranks_that_share_too_few_cores_are_never_blamed():
    job = Job(Topology(tp=2, pp=2), noise=0.05)
    queueing = np.ones(4)

    def crowd(rows):
        if job.random.random() < 0.05:
            queueing[:] = job.random.uniform(0.3, 2.5, 4)
        rows["cpu_wait_ms"] = rows["compute_ms"] * queueing
        stretch(rows, 1 + queueing)

    edit_rows(job, crowd)
    job.run(1000)
    assert not blamed(job)


def test_throttling_and_a_slow_loader_are_given_as_evidence():
    def suffer(rows):
        rows["data_ms"], rows["gpu_throttle"], rows["gpu_clock_mhz"] = 1, 0x04, 1900
        if job.step > 12:
            rows["data_ms"][0] = 80
            rows["gpu_throttle"][2], rows["gpu_clock_mhz"][2] = 0x24, 1200
            stretch(rows, [1, 1, 1.5, 1])

    job = Job(Topology(dp=4))
    edit_rows(job, suffer)
    job.run(22)
    [episode] = job.detector.open_episodes
    evidence = " ".join(episode.evidence)
    assert episode.ranks == (0, 2)
    assert "Slow data loader: rank 0" in evidence and "1200 MHz" in evidence
    assert "heat" in evidence and "power cap" not in evidence


def test_sampled_times_that_a_slow_gpu_reports_a_step_late():
    def sample(step):
        step.ranks["compute_ms"][np.array([0, 0, 1, 0]) != step.step % 5] = np.nan
        return replace(step, traffic=None)

    job = Job(Topology(dp=4))
    job.edit = sample
    job.run(50)
    job.slow[2] = 1.5
    job.run(35)
    assert job.named() == [("compute", (2,))]
    assert len({episode.detected_step for episode in job.events}) == 1


def test_a_slowdown_of_every_rank_is_unknown():
    job = started(Topology(pp=2, dp=2))
    job.slow = dict.fromkeys(range(4), 1.5)
    job.run(40)
    assert job.named() == [("unknown", ())]
    assert not blamed(job)


def test_a_long_last_stage_ends_when_layers_move():
    job = Job(Topology(pp=2, dp=2))
    job.loss_ms = 20
    job.run(20)
    assert job.named() == [("stage_imbalance", ())]
    job.replan(layers=(6, 2))
    job.run(15)
    assert job.named() == []


def test_uneven_samples_blame_no_rank():
    job = Job(Topology(pp=2, dp=8))
    edit_rows(job, lambda rows: stretch(rows, np.tile(job.random.lognormal(0, 0.2, 8), 2)))
    job.run(200)
    assert job.named() == [("data_imbalance", ())]
    assert not blamed(job)


def without_hooks(topology, clock, window=lambda step: True):
    job = Job(topology, can_test=False)
    job.hooks, job.clock = False, clock
    job.edit = lambda step: step if window(step.step) else replace(step, traffic=None)
    job.run(20)
    return job


@pytest.mark.parametrize("fault", ["rank", "link"])
def test_host_times_of_nccl_calls_name_nothing(fault):
    job = without_hooks(Topology(dp=4), Clock.ENQUEUE)
    if fault == "rank":
        job.slow[1] = 2
    else:
        job.slow_a_link(0, 1, 2)
    job.run(30)
    assert job.named() == [("unknown", ())]


def test_blocking_times_name_a_rank_in_a_script_without_hooks():
    job = without_hooks(Topology(dp=4), Clock.BLOCKING)
    job.slow[1] = 1.5
    job.run(10)
    assert job.named() == [("compute", (1,))]


@pytest.mark.parametrize("topology", LAYOUTS)
@pytest.mark.parametrize("fault", ["rank", "link"])
def test_short_windows_of_kernel_times_name_a_gpu_or_a_link(topology, fault):
    job = without_hooks(topology, Clock.DEVICE, lambda step: step in (5, 6, 7, 31, 32, 33))
    if fault == "rank":
        job.slow[1], expected = 2, ("compute", (1,))
    else:
        job.slow_a_link(0, 1, 2)
        expected = ("link", (0, 1, 2, 3) if topology.dp == 4 else (0, 1))
    job.run(30)
    assert job.named() == [expected]
    job.slow, job.slow_links = {}, {}
    job.run(15)
    assert job.named() == []
    assert blamed(job) == {expected}


def test_steps_that_repeat_after_a_crash_keep_the_episode():
    job = started(Topology(dp=4))
    job.slow[1] = 2
    job.run(20)
    job.step -= 18
    job.replan()
    assert job.run(30) == []
    assert job.named() == [("compute", (1,))]


def test_one_slow_rank_among_a_thousand():
    job = Job(Topology(tp=8, pp=4, dp=32), spikes=0.002)
    job.communicators = {}
    job.run(20)
    job.slow[777] = 1.2
    job.run(20)
    assert blamed(job) == {("compute", (777,))}


def test_waiting_for_a_core_excuses_nothing_where_it_does_not_slow_the_device():
    def crowd(rows):
        rows["cpu_wait_ms"] = rows["compute_ms"] * job.random.uniform(0.3, 0.8, 4)

    job = Job(Topology(tp=2, pp=2), noise=0.01, spikes=0)
    edit_rows(job, crowd)
    job.run(12)
    job.slow[2] = 1.2
    job.run(8)
    assert job.named() == [("compute", (2,))]
