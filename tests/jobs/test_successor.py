"""A controller that takes over from one that died."""

import signal
import subprocess

import pytest

from tests.harness import BIN, TINY, cluster_arguments, free_port, is_alive

pytestmark = pytest.mark.slow

PP2 = (*TINY, "--tp", 1, "--pp", 2)


def replace_controller(job):
    controller = job.descendant("control.controller")
    controller.kill()
    job.wait_for(lambda: not is_alive(controller.pid))


def test_it_answers_a_stop_that_was_under_way(supervisor, faults):
    job = supervisor(*PP2, env=faults.env)
    job.wait_running()
    faults.arm("pause", rank=0, seconds=8)
    job.wait_for(lambda: not faults.path.exists(), "the pause")
    with subprocess.Popen([BIN / "failslow", "stop", "--logdir", job.logdir], env=job.env) as stop:
        job.wait_for_event("stop_requested")
        job.wait_for(lambda: job.status()["state"] == "stopping")
        replace_controller(job)
        job.finish()
    assert stop.returncode == 0


def test_it_still_dismisses_a_node_that_was_replaced(supervisor, tmp_path):
    port, shared = free_port(), ("--ckpt-dir", tmp_path / "shared", "--node-timeout", 3)
    first, second, _ = (
        supervisor(*PP2, *cluster_arguments(2, n), *shared, *more, name=f"node{n}", port=port)
        for n, more in enumerate([(), (), ("--spare",)])
    )
    first.wait_for(lambda: first.wait_running()["spares"], "the spare")
    frozen = second.descendants()
    for process in frozen:
        process.suspend()
    first.wait_for_event("node_replaced")
    first.wait_running(generation=2)
    replace_controller(first)
    first.advance(5)
    for process in frozen:
        process.send_signal(signal.SIGCONT)
    second.finish(1)
    assert "replaced by a spare" in second.console()
