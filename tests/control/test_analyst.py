"""What the controller asks of the workers, given a simulated job's steps."""

from dataclasses import replace

import pytest

from failslow.config.job import resolve
from failslow.control.analyst import Analyst
from failslow.control.journal import Journal
from failslow.control.record import Record, Stage
from failslow.layout import Layout
from failslow.measure import Clock
from failslow.protocol import Facts, Order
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
