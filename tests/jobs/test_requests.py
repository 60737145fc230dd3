"""Good and bad requests to a real job, and stopping and resuming it."""

import os
import pty
import signal
import subprocess

import pytest

from tests.harness import BIN, TINY, clean_environment, free_port

PP2_DP2 = (*TINY, "--tp", 1, "--pp", 2, "--nproc-per-node", 4)
PP2 = (*TINY, "--tp", 1, "--pp", 2)

BAD_KEYS = [
    ({"pp_num_layers_0": 3, "pp_num_layers_1": 3, "terminate_ctl": 123}, "adds up to 6"),
    ({"pp_num_layers_0": 0, "pp_num_layers_1": 4, "terminate_ctl": 321}, "empty"),
    ({"pp_num_layers_0": 1, "pp_num_layers_1": 3, "pp_offset_1": 2, "terminate_ctl": 123}, "gap"),
    ({"pp_num_layers_0": "three", "terminate_ctl": 123}, "whole number"),
    ({"terminate_ctl": 999}, "'999'"),
    ({"batch_distribution": "[3, 3]", "dp_version": 1}, "adds up to 6"),
    ({"batch_distribution": "[4]", "dp_version": 2}, "2 replica(s)"),
    ({"batch_distribution": "[4, 0]", "dp_version": 3}, "empty"),
    ({"batch_distribution": "__import__('os')", "dp_version": 4}, "must be a list"),
]


@pytest.mark.slow
def test_a_job_refuses_bad_requests_and_takes_good_ones(supervisor, reference, faults):
    job = supervisor(*PP2_DP2, env=faults.env)
    pids = [worker["pid"] for worker in job.wait_running()["workers"]]
    client = job.redis
    in_force = {
        "terminate_ctl": "None",
        "pp_num_layers_0": "2",
        "pp_offset_1": "2",
        "batch_distribution": "[2, 2]",
    }
    for count, (keys, reason) in enumerate(BAD_KEYS, 1):
        client.mset(keys)
        assert reason in job.wait_for_event("request_refused", count)["reason"]
        job.wait_for(lambda: client.mget(in_force) == list(in_force.values()), "the write-back")
        assert reason in client.get("last_error")
    refused = job.command("repartition", "1,1")
    assert (refused.returncode, "adds up to 2" in refused.stderr) == (1, True)
    assert "--allow-inject" in job.command("inject", "--rank", 1).stderr

    client.mset({"batch_distribution": "[3, 1]", "dp_version": 5})
    job.wait_for(lambda: job.status()["micro_batches"] == [3, 1], "the new micro-batches")
    tokens = [worker["tokens"] for worker in job.advance(1)["workers"]]
    assert tokens == [48, 16, 48, 16]
    job.must("rebalance", "1,3")
    assert client.mget("batch_distribution", "dp_version") == ["[1, 3]", "6"]
    assert [worker["pid"] for worker in job.status()["workers"]] == pids

    # The second request arrives while the first is under way, with the very same value.
    client.mset({"pp_num_layers_0": 1, "pp_num_layers_1": 3, "terminate_ctl": 123})
    job.wait_for(lambda: client.ttl("terminate_ctl") > 0, "the first to be taken")
    client.mset({"pp_num_layers_0": 3, "pp_num_layers_1": 1, "terminate_ctl": 123})
    job.wait_for(lambda: client.get("terminate_ctl") == "None", "both moves")
    assert job.status()["layers"] == [3, 1]

    faults.arm("run out of memory", layers=[1, 3], again=True)
    refused = job.command("repartition", "1,3")
    assert (refused.returncode, "out of memory" in refused.stderr) == (1, True)
    assert job.wait_running(generation=4)["layers"] == [3, 1]

    job.must("reassign", "0,2,1,3")
    assert job.status()["held"]
    job.must("release")
    assert not job.status()["held"]
    job.stop()
    splits = [event["layers"] for event in job.events("generation_started")]
    assert splits == [[2, 2], [1, 3], [3, 1], [3, 1], [3, 1]]
    assert [step["step"] for step in job.steps()] == list(range(1, len(job.steps()) + 1))
    reference.check(PP2_DP2, job.losses(), 1e-4)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_ctrl_c_saves_and_the_same_line_resumes_with_the_split_in_force(supervisor, reference):
    arguments = (*PP2, "--start-method", "standby")
    first = supervisor(*arguments)
    first.wait_running()
    first.must("repartition", "1,3")
    first.process.send_signal(signal.SIGINT)
    first.finish(128 + signal.SIGINT)
    losses = first.losses()

    before = snapshot(first.logdir / "checkpoints")
    other_model = supervisor(*arguments, "--hsize", 64)
    other_model.finish(2)
    assert "hsize 32 there and 64 here" in other_model.console()
    assert snapshot(first.logdir / "checkpoints") == before

    second = supervisor(*PP2)
    assert second.wait_running()["layers"] == [1, 3]
    rival = supervisor(*PP2, "--ckpt-dir", first.logdir / "checkpoints", name="rival")
    rival.finish(2)
    assert "in use by another job" in rival.console()
    second.stop()
    assert second.steps()[0]["step"] == max(losses) + 1
    reference.check(PP2, losses | second.losses())


@pytest.mark.slow
def test_random_state_and_master_weights_survive_both_kinds_of_restart(supervisor, reference):
    arguments = (*TINY, "--tp", 2, "--pp", 1, "--dropout", 0.2, "--precision", "bf16")
    job = supervisor(*arguments)
    job.wait_running()
    job.must("restart")
    job.must("restart", "--disk")
    job.advance(2)
    job.stop()
    reference.check(arguments, job.losses(), 0)


@pytest.mark.slow
def test_a_terminal_shows_progress_and_a_finished_run_is_not_trained_again(tmp_path):
    command = [BIN / "failslow-run", *TINY, "--tp", 1, "--pp", 1, "--iter", 60]
    command = list(map(str, [*command, "--redis-port", free_port()]))
    options = {"cwd": tmp_path, "env": clean_environment(TERM="xterm")}
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stdout=terminal, **options) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(screen, 4096)
    os.close(screen)
    assert process.returncode == 0
    assert b"\r\x1b[K\x1b[?7l[###" in shown and b"loss" in shown and b" left" in shown

    again = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    assert "already finished" in again.stdout and "\x1b" not in again.stdout
    subprocess.run([*command, "--fresh-if-finished"], capture_output=True, check=True, **options)
    assert len(list(tmp_path.glob("trainlog/checkpoints*/iter_0000060"))) == 2
