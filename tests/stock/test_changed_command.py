"""A stock job has stored a snapshot, and its operator changes something before the next start."""

import os
import re
import signal

import pytest

from failslow.storage import snapshots
from failslow.storage.checkpoints import TRACKER
from tests.stock.jobs import MODEL, OWN_SCRIPT, SAVING, on_both, on_checkout

pytestmark = pytest.mark.timeout(900)

FLAGS = ("--mitigate", "off", "--snapshot-interval", 2, "--max-restarts", 0)
COMMAND = (*FLAGS, "--", OWN_SCRIPT, *MODEL, *SAVING, "--lr-decay-style", "constant")


def give_up(start, *more, after=8):
    """Returns the step of the snapshot that the job has stored."""
    job = start(*COMMAND, *more)
    job.wait_for(lambda: (job.status().get("last_good_step") or 0) >= after, "a snapshot")
    os.kill(job.worker_pid(0), signal.SIGKILL)
    job.finish(1)
    return job.folder / "saved", snapshots.stored_steps(job.folder / "saved")[0]


def refused(start, *more):
    job = start(*COMMAND, *more)
    job.finish(2)
    assert not job.steps()
    return job.console().splitlines()[-1]


@on_both
def test_a_change_is_refused_or_takes_effect(start):
    saved, step = give_up(start)
    # Other heads leave every weight's shape as it was.
    assert "--num-attention-heads is 2 there and 4 here" in refused(
        start, "--num-attention-heads", 4
    )
    assert "--override-opt-param-scheduler" in refused(start, "--lr", 1e-3)
    assert snapshots.stored_steps(saved) == [step]

    job = start(*COMMAND, "--lr", 1e-3, "--override-opt-param-scheduler")
    job.wait_running(step=step + 3)
    job.stop()
    assert job.events("generation_started")[0]["source"] == "snapshot"
    assert re.findall(r"learning rate: (\S+)", job.console())[:3] == ["1.000000E-03"] * 3


@on_checkout
def test_another_run_to_begin_from_is_refused(start):
    give_up(start)
    assert "fresh weights there and --load base" in refused(start, "--load", "base", "--finetune")


@on_both
def test_a_lowered_tracker_goes_back_behind_it(start):
    go_back(start, "tracker")


@on_checkout
def test_a_new_ckpt_step_goes_back_behind_it(start):
    go_back(start, "--ckpt-step")


def go_back(start, how):
    saved, step = give_up(start, "--save-interval", 20, after=44)
    if how == "tracker":
        (saved / TRACKER).write_text("20\n")
    more = () if how == "tracker" else ("--ckpt-step", 20)
    job = start(*COMMAND, *more, "--exit-interval", 25)
    job.finish()
    assert min(job.losses()) == 21
    names = {path.name.partition("-aside")[0] for path in saved.iterdir()}
    assert {f"snapshot_{step:07d}.set", "iter_0000040.set", "iter_0000025"} <= names


@on_checkout
def test_a_new_rate_outlasts_a_crash_before_the_first_new_snapshot(start):
    _, step = give_up(start)
    flags = ("--mitigate", "off", "--snapshot-interval", 0, "--", *COMMAND[len(FLAGS) + 1 :])
    job = start(*flags, "--lr", 1e-3, "--override-opt-param-scheduler")
    os.kill(job.worker_pid(0), signal.SIGKILL)
    job.wait_running(generation=3, step=step + 3)
    job.stop()
    assert [event["source"] for event in job.events("generation_started")] == ["snapshot"] * 2
    assert set(re.findall(r"learning rate: (\S+)", job.console())) == {"1.000000E-03"}
