"""The bundled trainer, when its numbers stop being finite."""

import json

import pytest

from tests.harness import NO_SNAPSHOTS, TINY

PP2 = (*TINY, *NO_SNAPSHOTS, "--tp", 1, "--pp", 2, "--save-interval", 5)


def saved(job):
    return sorted(int(path.name[5:]) for path in job.logdir.glob("checkpoints/iter_???????"))


@pytest.mark.slow
def test_a_passing_fault_is_made_again_and_one_that_recurs_ends_the_job(
    supervisor, reference, faults
):
    faults.arm("overflow", rank=0, step=7)
    job = supervisor(*PP2, "--on-success", "touch merged", "--iter", 400, env=faults.env)
    recovered = job.wait_for_event("loss_recovered")
    assert (recovered["step"], recovered["ranks"]) == (8, [0, 1])
    assert job.events("generation_started")[1]["step"] == 5

    # The loss of this step is finite, and the weights that it would save are not.
    bad = (job.wait_running()["step"] + 30) // 5 * 5
    faults.arm("overflow", rank=0, step=bad, again=True)
    job.finish(1)
    (diverged,) = job.events("loss_diverged")
    assert diverged["step"] == bad and "--lr" in job.console().splitlines()[-1]
    assert saved(job) == [bad - 15, bad - 10, bad - 5]
    assert len(job.events("generation_started")) == 3 and not job.events("worker_failed")
    assert not (job.folder / "merged").exists()
    reference.check((*PP2, "--iter", 400), job.losses())


SCRIPT = """
import os, torch.distributed as dist
from failslow import api
dist.init_process_group("gloo")
with api.training(total_steps=80) as run:
    while run.step < 80:
        loss = 2 + run.step % 3 / 100 + 50 * (run.step == 59)
        bad = float("-inf" if dist.get_rank() else "inf")
        run.end_step(loss=bad if run.step >= 69 and dist.get_rank() < 2 else loss)
"""


@pytest.mark.slow
def test_a_script_that_cannot_be_rolled_back_gets_the_events(supervisor, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    flags = ("--nproc-per-node", 3, "--on-success", "touch merged")
    job = supervisor(*flags, "--", tmp_path / "train.py")
    job.finish(1)
    assert [event["step"] for event in job.events("loss_spiked")] == [60]
    assert [(e["step"], e["ranks"]) for e in job.events("loss_diverged")] == [(70, [0, 1])]
    assert len(job.steps()) == 80 and not (job.folder / "merged").exists()
    for line in (job.run_folder / "steps.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


PLAIN_SCRIPT = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1, 21):
    optimizer.zero_grad()
    loss = model(torch.ones(2)).sum() * (torch.nan if step == 12 else 1)
    (loss + (torch.inf if step == 5 else 0)).backward()
    optimizer.step()
"""


def test_a_script_that_reports_no_loss_gets_the_event_and_is_left_alone(supervisor, tmp_path):
    (tmp_path / "train.py").write_text(PLAIN_SCRIPT)
    job = supervisor("--", tmp_path / "train.py")
    job.finish()
    assert [(e["step"], e["ranks"]) for e in job.events("loss_diverged")] == [(12, [0])]


@pytest.mark.storage
def test_weights_that_spoil_both_snapshots_are_left_for_the_checkpoint(
    supervisor, reference, faults
):
    model = (*TINY, "--tp", 1, "--pp", 1, "--save-interval", 20)
    faults.arm("spoil a weight", step=23)
    job = supervisor(*model, "--snapshot-interval", 2, env=faults.env)
    bad = job.wait_for_event("loss_recovered")["step"]
    job.stop()
    _, *from_memory, last = job.events("generation_started")
    assert from_memory and all(23 < each["step"] < bad for each in from_memory)
    assert (last["source"], last["step"]) == ("disk", 20)
    reference.check(model, job.losses())
