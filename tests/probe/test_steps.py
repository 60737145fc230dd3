"""Finding steps in made-up call sequences, polled twice a second as the agent does."""

import random

import numpy as np
import pytest

from failslow.measure.step import Clock
from failslow.probe.format import RECORD, Op
from failslow.probe.steps import StepFinder

WORLD, TP, DP, PP = 1, 2, 3, 4
SIZES = {WORLD: 16, TP: 2, DP: 4, PP: 2}
BARRIER = (WORLD, Op.ALL_REDUCE, 4, -1)
START_UP = [BARRIER] * 5 + [(DP, Op.BROADCAST, 1000 + size, -1) for size in range(20)] + [BARRIER]
LAYER = [(TP, Op.ALL_REDUCE, 1 << 20, -1)] * 2
SEND, RECV = (PP, Op.SEND, 1 << 20, 1), (PP, Op.RECV, 1 << 20, 1)
GRADIENTS = [(DP, Op.ALL_REDUCE, 1 << 24, -1)] * 3 + [(DP, Op.ALL_REDUCE, 12345, -1)]
CLOSING = [BARRIER, (DP, Op.ALL_REDUCE, 8, -1), BARRIER]


def megatron(micro_batches=4, layers=3, last_stage=False):
    passes = [RECV, *LAYER * layers * 2, SEND]
    if not last_stage:
        passes = [*LAYER * layers, SEND, RECV, *LAYER * layers]
    return passes * micro_batches + GRADIENTS + CLOSING


class Trace:
    def __init__(self, clock=Clock.ENQUEUE):
        self.rows, self.now_ns, self.clock, self.random = [], 10**12, clock, random.Random(1)
        self.run(START_UP, 700)

    def run(self, calls, ms):
        for communicator, op, nbytes, peer in calls:
            self.now_ns += int(ms * 1e6 / len(calls) * self.random.uniform(0.97, 1.03))
            end_ns = self.now_ns
            self.rows.append((0, communicator, 0, nbytes, 0, end_ns, 1e5, peer, op, self.clock, 0))

    def steps(self, poll_ns=5 * 10**8):
        records = np.array(self.rows, RECORD)
        polls = records["end_ns"].searchsorted(np.arange(10**12, self.now_ns, poll_ns))
        finder = StepFinder(0, SIZES)
        return [step for part in np.split(records, polls) for step in finder.feed(part)]


def period(steps):
    return np.median([step.time_ms for step in steps])


@pytest.mark.parametrize(
    ("calls", "ms"),
    [
        (megatron(), 1000),
        (megatron(), 40),
        (megatron(micro_batches=64, layers=24), 30000),
        (LAYER * 40 + [(TP, Op.ALL_REDUCE, 4, -1)], 500),
        ([SEND, RECV] * 8 + [BARRIER], 500),
        (GRADIENTS, 200),
        (GRADIENTS[:1], 200),
        ([BARRIER], 200),
    ],
    ids=["megatron", "fast", "long", "tensor", "pipeline", "ddp", "one bucket", "one scalar"],
)
def test_the_period_is_found_within_one_percent(calls, ms):
    trace, count = Trace(), 12 if ms > 1000 else 60
    for _ in range(count):
        trace.run(calls, ms)
    steps = trace.steps()
    assert period(steps) == pytest.approx(ms, rel=0.01)
    assert count - 2 <= len(steps) <= count + 6
    assert steps[-1].traffic["calls"].sum() == len(calls)
    assert np.isnan(steps[-1].wait_ms)


def interrupted(last_stage):
    trace = Trace()
    trace.run([(PP, Op.SEND, 24, 1)] * last_stage, 1)
    for step in range(1, 61):
        trace.run(megatron(last_stage=last_stage), 300)
        if step % 7 == 0:
            trace.run([(WORLD, Op.ALL_GATHER, 96, -1)], 2)
        if step % 20 == 0:
            for _ in range(150):
                trace.run([*LAYER * 3, RECV if last_stage else SEND, CLOSING[1]], 30)
        if step % 25 == 0:
            trace.run([BARRIER, BARRIER], 4000)
    return trace


def test_logging_evaluation_and_saves_are_counted_past_and_ranks_agree():
    first, last = interrupted(False).steps(), interrupted(True).steps(poll_ns=17 * 10**8)
    assert [step.index for step in first] == [step.index for step in last]
    assert first[0].index == 1
    assert first[-1].index == 59
    assert len(first) >= 45
    assert all(step.time_ms == pytest.approx(300, rel=0.02) for step in first + last)


@pytest.mark.parametrize("calls", [GRADIENTS, GRADIENTS[:1]])
def test_a_logging_interval_is_not_taken_for_the_step(calls):
    trace = Trace()
    for step in range(1, 201):
        trace.run(calls + [BARRIER] * (step % 10 == 0), 50)
    assert period(trace.steps()) == pytest.approx(50, rel=0.01)


def test_sizes_that_change_every_step_do_not_hide_the_period():
    trace = Trace()
    for _ in range(40):
        experts = [(TP, Op.ALL_TO_ALL, trace.random.randrange(999, 10**6), -1) for _ in range(6)]
        trace.run(experts + GRADIENTS + CLOSING, 400)
    steps = trace.steps()
    assert (len(steps), period(steps)) == (39, pytest.approx(400, rel=0.01))


def test_a_slowdown_shows_and_blocking_calls_give_the_waiting_time():
    trace = Trace(Clock.BLOCKING)
    for step in range(40):
        trace.run(GRADIENTS + CLOSING, 200 if step < 20 else 300)
    steps = trace.steps()
    assert (period(steps[:18]), period(steps[21:])) == pytest.approx((200, 300), rel=0.01)
    assert steps[-1].wait_ms == pytest.approx(0.7)


@pytest.mark.parametrize("micro_batches", [2, 8])
def test_a_new_batch_size_is_learnt_and_the_count_goes_on(micro_batches):
    trace = Trace()
    for step in range(60):
        trace.run(*((megatron(), 400) if step < 20 else (megatron(micro_batches), 700)))
    steps = trace.steps()
    assert steps[-1].index == 59
    assert period(steps[-30:]) == pytest.approx(700, rel=0.01)


def test_device_records_join_the_step_in_which_they_arrive():
    trace = Trace()
    for _ in range(20):
        trace.run(GRADIENTS + CLOSING, 200)
        trace.rows.append((0, 9, 0, 64, 0, trace.now_ns, 3e6, -1, Op.ALL_REDUCE, Clock.DEVICE, 0))
    traffic = trace.steps()[-1].traffic
    assert traffic[traffic["clock"] == Clock.DEVICE]["total_ms"].tolist() == [3]


def test_calls_that_never_repeat_give_no_steps():
    trace = Trace()
    for _ in range(2000):
        trace.run([trace.random.choice([SEND, RECV, BARRIER, *GRADIENTS[2:], LAYER[0]])], 10)
    assert trace.steps() == []
