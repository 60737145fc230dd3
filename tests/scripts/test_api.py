import os
import signal
import subprocess
import sys
import textwrap

import pytest

from failslow import api
from tests.harness import clean_environment

slow = pytest.mark.slow


def script(folder, text):
    path = folder / "script.py"
    path.write_text("import sys, time\nfrom failslow import api\n" + textwrap.dedent(text))
    return path


def test_without_a_supervisor_it_counts_steps_and_imports_no_torch(tmp_path):
    path = script(
        tmp_path,
        """
        with api.training(step=5, total_steps=7, resumes=True) as run:
            while run.step < 7 and not run.should_stop:
                run.end_step(loss=1.0)
            with run.phase("save"):
                print(run.step, {"torch", "numpy", "megatron_patches"} & set(sys.modules))
        """,
    )
    # As a worker's subprocess finds it.
    env = clean_environment(FAILSLOW_WORKER_PID="1", FAILSLOW_ASSIGNMENT="/nowhere")
    assert subprocess.check_output([sys.executable, path], env=env, text=True) == "7 set()\n"


def test_mistakes_show_before_the_script_is_ever_supervised():
    with pytest.raises(ValueError, match="from 0"):
        api.training(step=-1)
    with api.training() as run, pytest.raises(ValueError, match="'evaluation' or 'save'"):
        run.phase("eval")


@slow
@pytest.mark.parametrize("launcher", ["direct", "accelerate"])
def test_a_lone_rank_is_told_to_stop_and_skips_what_follows_training(
    supervisor, tmp_path, launcher
):
    path = script(
        tmp_path,
        """
        with api.training(step=10) as run:
            while not run.should_stop:
                time.sleep(0.01)
                run.end_step(loss=0.5)
            print("saving", run.step)
        print("exporting")
        """,
    )
    job = supervisor("--launcher", launcher, "--", path, env={"HF_HOME": str(tmp_path)})
    job.wait_running(step=12)
    refused = job.command("restart")
    assert refused.returncode and "does not say that it resumes" in refused.stderr
    job.process.send_signal(signal.SIGUSR1)
    job.finish(128 + signal.SIGUSR1)
    assert min(job.losses().items()) == (11, 0.5)
    assert f"saving {job.steps()[-1]['step']}" in job.output()
    assert "exporting" not in job.output() and "failslow:" not in job.output()


@slow
def test_long_work_is_no_hang_and_a_failed_export_is_no_success(supervisor, tmp_path):
    path = script(
        tmp_path,
        """
        with api.training(resumes=True) as run:
            run.end_step()
            with run.phase("evaluation"):
                time.sleep(5)
            run.end_step()
        time.sleep(5)
        sys.exit("the export failed")
        """,
    )
    flags = ("--hang-timeout", 3, "--max-restarts", 0, "--on-success", "touch merged")
    job = supervisor(*flags, "--", path)
    job.finish(1)
    assert "the export failed" in job.output() and not job.events("hang_detected")
    assert not (job.folder / "merged").exists()


@slow
def test_a_script_that_does_not_resume_is_not_started_over_when_a_rank_is_signalled(
    supervisor, tmp_path
):
    path = script(
        tmp_path,
        """
        with api.training() as run:
            while not run.should_stop:
                time.sleep(0.01)
                run.end_step()
        """,
    )
    job = supervisor("--", path)
    os.kill(job.worker_pid(0), signal.SIGTERM)
    job.finish(1)
    assert len(job.events("generation_started")) == 1


@slow
def test_a_missing_process_group_is_explained(supervisor, tmp_path):
    path = script(tmp_path, "with api.training(): pass")
    job = supervisor("--nproc-per-node", 2, "--", path)
    assert job.process.wait(180) == 2
    assert "Call init_process_group first" in job.console()


ASYNC_SAVES = {
    "thread": "threading.Thread(target=lambda: (slowly(), open('saved', 'w').close())).start()",
    "dcp": "dcp.async_save({'w': torch.ones(2)}, storage_writer=Writer('saved'), no_dist=True)",
}


@slow
@pytest.mark.parametrize("kind", ASYNC_SAVES)
def test_a_stop_waits_for_a_save_in_the_background(supervisor, tmp_path, kind):
    path = script(
        tmp_path,
        f"""
        import os, threading, torch, torch.distributed.checkpoint as dcp

        def slowly():
            time.sleep(3)

        class Writer(dcp.FileSystemWriter):
            def finish(self, *args, **kwargs):
                slowly()
                super().finish(*args, **kwargs)

        with api.training(resumes=True) as run:
            while not run.should_stop:
                time.sleep(0.01)
                run.end_step()
            {ASYNC_SAVES[kind]}
        """,
    )
    job = supervisor("--", path)
    job.wait_running(step=2)
    job.stop()
    assert (job.folder / {"thread": "saved", "dcp": "saved/.metadata"}[kind]).exists()
