"""What the controller asks of the workers, given a simulated job's steps."""

from dataclasses import replace

import pytest

from failslow.config.job import resolve
from failslow.control.mitigation import Analyst
from failslow.control.state import Record, Stage
from failslow.measure.step import Clock
from failslow.protocol.orders import Facts, Order, Timings
from failslow.runlog.event_log import Journal
from failslow.topology.layout import Layout
from tests.detect.simulator import Job


class Watched:
    def __init__(self, journal, layout, **flags):
        flags |= {"tp": layout.tp, "pp": layout.pp, "nproc_per_node": layout.world_size}
        job = resolve(flags | {"mitigate": "off"}, {}, None, (), lambda _: 8)
        self.simulated, self.events = Job(layout, spikes=0), []
        self.simulated.clock = Clock.ENQUEUE
        self.record = Record(
            order=Order(), stage=Stage.RUNNING, plan=self.simulated.plan, facts=Facts(layout=layout)
        )
        journal.event_listeners.append(self.events.append)
        self.analyst = Analyst(job, self.record, journal, lambda request: None)

    def run(self, steps, stretch=1):
        for _ in range(steps):
            self.simulated.step += 1
            step = self.simulated.measure()
            self.analyst.observe(replace(step, time_ms=step.time_ms * stretch), options=None)
        return self.record.order.directives


@pytest.fixture
def watched(tmp_path):
    journal = Journal(tmp_path)
    yield lambda layout, **flags: Watched(journal, layout, **flags)
    journal.close()


def test_workers_are_told_once_to_sample_every_step_and_once_to_stop(watched):
    job = watched(Layout(dp=4))
    assert not job.run(30).sample_every_step
    job.simulated.slow[1] = 2
    assert job.run(2).sample_every_step
    directives = job.run(30)
    assert (directives.sample_every_step, directives.serial) == (False, 2)


def answer(job, transfer_ms, skipped=""):
    test_id = job.record.order.directives.test_id
    for rank, transfers in enumerate([((0, 1, transfer_ms),) if transfer_ms else (), ()]):
        fields = {"matmul_ms": None, "transfers": transfers, "transfer_bytes": 64 << 20}
        job.analyst.add_timings(Timings(test_id=test_id, rank=rank, skipped=skipped, **fields))
    return [event for event in job.events if event["event"] == "hardware_tested"][-1]


def test_the_link_of_two_ranks_is_named_by_tests_that_come_one_at_a_time(watched):
    job = watched(Layout(dp=2))
    assert job.run(30).test.pairs == ((0, 1),)
    answer(job, 0.18)
    assert job.record.order.directives.test is None
    for test_id in (2, 3):
        assert job.run(60, stretch=1.5).test_id == test_id
        assert answer(job, 0.54)["links"] == ((0, 1),)
    assert [(episode.cause, episode.ranks) for episode in job.analyst.episodes] == [
        ("link", (0, 1))
    ]


def test_the_event_says_what_was_skipped(watched):
    job = watched(Layout(dp=2))
    job.run(30)
    event = answer(job, None, "too little memory was free for the transfers")
    assert event["skipped"] == "On ranks 0 and 1, too little memory was free for the transfers."
    assert event["skipped"] in event["message"]


def test_ranks_that_share_a_gpu_are_not_tested(watched):
    job = watched(Layout(dp=2), share_gpu=True)
    job.run(30)
    assert job.run(60, stretch=1.5).test_id == 0
