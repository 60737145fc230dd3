"""However a supervisor is killed, its folder in shared memory does not stay."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

from tests.harness import is_alive, wait_until

WAIT = "import time\nprint('waiting')\ntime.sleep(999)\n"
# The supervisor kills itself in place of its first fork, or its agent finds the guardian gone.
EARLY = {
    "before the fork": "os.fork = lambda: os.kill(os.getpid(), 9)",
    "after the fork": "os.execv = lambda *_: os.kill(os.getpid(), 9)\n"
    "guardian, setsid = os.getpid(), os.setsid\n"
    "def late():\n"
    "    while os.getppid() == guardian: time.sleep(0.01)\n"
    "    setsid()\n"
    "os.setsid = late",
}


@pytest.fixture
def start(supervisor, tmp_path):
    (tmp_path / "wait.py").write_text(WAIT)
    return lambda **options: supervisor(tmp_path / "wait.py", **options)


def running(job):
    job.wait_for(lambda: "waiting" in job.output())
    return job


def kill_at_once(processes):
    """None gets to see another's death."""
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)
    wait_until(lambda: not any(is_alive(each.pid) for each in processes), "them to die")


def janitors(job):
    """Outside the job's tree, they are known by the folder that they were given."""
    folders = {p: (p.info["environ"] or {}).get("FOLDER") for p in psutil.process_iter(["environ"])}
    return [p for p, folder in folders.items() if folder and Path(folder).parent == job.memory]


def wait_for_nothing_left(job):
    wait_until(lambda: not job.leftovers() and not janitors(job), "the folder to go", 30)


@pytest.mark.parametrize("victims", ["guardian and agent", "the whole tree"])
def test_it_goes_with_a_supervisor_that_cannot_clear_up(start, victims):
    job = running(start())
    others = job.descendants() if victims == "the whole tree" else [job.descendant("failslow-run")]
    # The agent first, as a process that is stopped is woken when its parent dies.
    kill_at_once([*others, psutil.Process(job.process.pid)])
    wait_for_nothing_left(job)


@pytest.mark.parametrize("moment", EARLY)
def test_it_goes_with_one_that_is_killed_as_it_starts(start, tmp_path, moment):
    (tmp_path / "sitecustomize.py").write_text(f"import os, time\n{EARLY[moment]}\n")
    job = start(env={"PYTHONPATH": str(tmp_path)})
    assert job.process.wait() == -9
    wait_for_nothing_left(job)


def test_the_janitor_has_gone_when_a_job_ends(start):
    job = running(start())
    (janitor,) = janitors(job)
    janitor.terminate()
    assert list(job.memory.iterdir())
    job.process.terminate()
    job.finish(143)
    assert not janitors(job)


def test_if_the_janitor_is_killed_too_the_next_start_removes_it_and_no_other(start, tmp_path):
    killed = running(start(name="killed"))
    (abandoned,) = killed.memory.iterdir()
    alive = running(start(name="alive", memory=killed.memory))
    kept = {*killed.memory.iterdir()} - {abandoned}
    own = [p for p in janitors(killed) if p.environ()["FOLDER"] == str(abandoned)]
    kill_at_once([*own, *killed.descendants(), psutil.Process(killed.process.pid)])
    assert abandoned.exists()

    half_removed = killed.memory / "failslow-0123456789ab"
    users, link = killed.memory / "failslow-data", killed.memory / "failslow-ba9876543210"
    for folder in (half_removed, users, tmp_path / "elsewhere"):
        folder.mkdir(mode=0o700)
        (folder / "file").touch()
    os.symlink(tmp_path / "elsewhere", link)
    running(start(name="next", memory=killed.memory))
    assert not abandoned.exists() and not half_removed.exists()
    assert kept < {*killed.memory.iterdir()} and alive.status()
    assert os.listdir(users) == os.listdir(link) == ["file"]
