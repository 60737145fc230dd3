"""What we hide of a job's command is in no command line of ours, and no echo carries it out."""

import contextlib
import json

import psutil
import pytest

from tests.receiver import DIRECT, SECRET, Receiver

WAIT = "import os, time\nprint('waiting')\nwhile not os.path.exists('go'): time.sleep(0.02)\n"
ECHOES = {
    "argparse": "import argparse\nargparse.ArgumentParser().parse_args()\n",
    "an error": "import sys\nraise ValueError(f'cannot log in with {sys.argv[1:]}')\n",
    "a cut line": "import sys\nsys.exit('ValueError: ' + 'x' * 381 + sys.argv[2])\n",
}


def command_lines(job):
    lines = []
    for process in (psutil.Process(job.process.pid), *job.descendants()):
        with contextlib.suppress(psutil.NoSuchProcess):
            lines.append(" ".join(process.cmdline()))
    return "\n".join(lines)


def test_ps_shows_no_secret_of_a_flag(supervisor, tmp_path):
    (tmp_path / "wait.py").write_text(WAIT)
    command = "TOKEN=hush; touch began; until [ -e over ]; do sleep 0.02; done; echo $TOKEN"
    with Receiver() as receiver:
        job = supervisor(
            *(f"--webhook={receiver.url}", "--on-success", command, "--on-event", ": hush"),
            *("--max-restarts", 0, tmp_path / "wait.py"),
            env=DIRECT,
        )
        job.wait_for(lambda: "waiting" in job.output())
        shown = command_lines(job)
        (job.folder / "go").touch()
        job.wait_for((job.folder / "began").exists)
        shown += command_lines(job)
        assert SECRET not in shown and "hush" not in shown
        assert "--webhook=(hidden)" in shown and "--max-restarts 0" in shown
        (job.folder / "over").touch()
        job.finish()
        assert receiver.of("run_finished")
    assert (job.run_folder / "on_success.log").read_text() == "hush\n"


@pytest.mark.compat
def test_ps_shows_no_secret_of_a_megatron_script(supervisor, tmp_path):
    script = f"from megatron.training import pretrain\nimport sys\nprint(sys.argv)\n{WAIT}"
    (tmp_path / "train.py").write_text(script)
    job = supervisor(tmp_path / "train.py", "--wandb-api-key", "hush")
    job.wait_for(lambda: "waiting" in job.output())
    assert "hush" in job.output() and "hush" not in command_lines(job)


@pytest.mark.parametrize("echo", ECHOES)
def test_an_echoed_argument_reaches_only_the_workers_log(supervisor, tmp_path, echo):
    (tmp_path / "train.py").write_text(ECHOES[echo])
    with Receiver() as receiver:
        job = supervisor(
            *("--on-event", "cat >>told", tmp_path / "train.py", "--api-key", "hush-0123456789"),
            env=DIRECT | {"FAILSLOW_WEBHOOK": receiver.url},
        )
        job.finish(1)
    files = [job.run_folder / "events.jsonl", job.run_folder / "report.html", job.folder / "told"]
    for text in (json.dumps(receiver.posts), *(path.read_text() for path in files)):
        assert "hush" not in text and "(hidden)" in text
    assert "hush" not in job.console().splitlines()[-1] and "hush" in job.output()
