"""The callback, on the real Trainer."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.deploy.support import ROOT
from tests.harness import clean_environment, free_port

EXAMPLE = (ROOT / "examples/huggingface_trainer.py", ROOT / "LICENSE", "--logging-steps", 1)
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def logged_losses(checkpoint):
    history = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry["loss"] for entry in history if "loss" in entry}


def test_the_trainers_own_loss_is_reported_from_its_newest_whole_checkpoint(supervisor):
    first = supervisor(*EXAMPLE, "--steps", 6, "--save-steps", 2, env=OFFLINE)
    first.finish()
    saved = first.folder / "saved"
    expected = logged_losses(saved / "checkpoint-6")
    assert first.losses() == pytest.approx(expected, abs=1e-4) and len(expected) == 6
    assert first.steps()[0]["tokens"] == 2 * 4 * 32

    # As saves that a crash cut off leave them.
    (saved / "checkpoint-6/trainer_state.json").unlink()
    os.truncate(saved / "checkpoint-4/rng_state.pth", 100)
    second = supervisor(*EXAMPLE, "--steps", 6, "--save-steps", 2, env=OFFLINE)
    second.finish()
    assert second.losses() == pytest.approx({s: expected[s] for s in (3, 4, 5, 6)}, abs=1e-4)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_stop_a_restart_and_a_crash_change_no_loss(supervisor, tmp_path):
    script = (*EXAMPLE, "--steps", 300, "--save-steps", 70)
    first = supervisor("--nproc_per_node", 2, *script, env=OFFLINE)
    first.wait_running(step=5)
    first.process.terminate()
    first.finish(128 + signal.SIGTERM)
    saved, stopped_at = first.folder / "saved", max(first.losses())
    assert (saved / f"checkpoint-{stopped_at}").exists() and not (saved / "final").exists()
    steps = first.steps()

    second = supervisor("--nproc_per_node", 2, *script, env=OFFLINE)
    second.wait_running(step=stopped_at + 3)
    second.must("restart")
    second.advance(3)
    os.kill(second.worker_pid(1), signal.SIGKILL)
    second.finish()
    starts = [event["step"] for event in second.events("generation_started")]
    assert len(starts) == 3 and stopped_at < starts[1] <= starts[2]
    assert second.steps()[0]["step"] == stopped_at + 1
    assert (saved / "final").exists()

    alone = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", 2]
    alone += ["--master_port", free_port(), *script]
    env = clean_environment(ACCELERATE_USE_CPU="true", **OFFLINE)
    subprocess.run(list(map(str, alone)), cwd=tmp_path, env=env, check=True)
    expected = logged_losses(tmp_path / "saved/checkpoint-300")
    steps += second.steps()
    assert {step["step"] for step in steps} == set(expected)
    assert max(abs(step["loss"] - expected[step["step"]]) for step in steps) < 1e-4
    assert steps[0]["tokens"] == 2 * 2 * 4 * 32


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_checkpoint_that_is_asked_for_beats_newer_ones_once(supervisor, tmp_path):
    script = tmp_path / "rolled_back.py"
    asking = 'trainer.train(resume_from_checkpoint="saved/checkpoint-2")'
    script.write_text(EXAMPLE[0].read_text().replace("trainer.train()", asking))

    def steps_made(path, last):
        job = supervisor(path, *EXAMPLE[1:], "--steps", last, "--save-steps", 2, env=OFFLINE)
        job.finish()
        return list(job.losses())

    assert steps_made(EXAMPLE[0], 6) == [1, 2, 3, 4, 5, 6]
    assert steps_made(script, 4) == [3, 4]
    assert steps_made(script, 5) == [5]
    aside = sorted(path.name for path in tmp_path.glob("node/saved/passed-over-*/*"))
    assert aside == ["checkpoint-4", "checkpoint-6"]
