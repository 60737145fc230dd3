"""`failslow-run --tp 2 --pp 2`, steered with plain redis-cli."""

import json
from pathlib import Path

MAIN_JOB = ("--tp", 2, "--pp", 2)


def ask(job, control, **keys):
    for key, value in keys.items():
        job.redis_cli("set", key, value)
    job.redis_cli("set", "terminate_ctl", control)
    job.wait_for(lambda: job.redis_cli("get", "terminate_ctl") == "None", "the request's end")


def layers_by_rank(job):
    return [worker["layers"] for worker in job.wait_running()["workers"]]


def test_redis_keys_repartition_the_main_job_without_changing_its_loss(supervisor, reference):
    job = supervisor(*MAIN_JOB)
    first = job.wait_running(step=2)
    assert layers_by_rank(job) == [[0, 1, 2, 3]] * 2 + [[4, 5, 6, 7]] * 2
    services = [job.descendant(word).pid for word in ("redis-server", "control.controller")]
    for process in (job.process, job.descendant("failslow-run"), job.descendant("controller")):
        assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()

    ask(job, 123, pp_num_layers_0=3, pp_num_layers_1=5, pp_offset_0=0, pp_offset_1=3)
    assert layers_by_rank(job) == [[0, 1, 2]] * 2 + [[3, 4, 5, 6, 7]] * 2
    assert not list(job.logdir.glob("checkpoints/iter_*"))
    assert [w["pid"] for w in job.status()["workers"]] == [w["pid"] for w in first["workers"]]

    ask(job, 321, pp_num_layers_0=6, pp_num_layers_1=2)
    assert layers_by_rank(job) == [[0, 1, 2, 3, 4, 5]] * 2 + [[6, 7]] * 2
    assert list(job.logdir.glob("checkpoints/iter_*"))
    assert job.redis.mget("pp_offset_1", "terminate", "total_num_layers") == ["6", "0", "8"]
    assert [job.descendant(word).pid for word in ("redis-server", "control.controller")] == services

    last = job.advance(2)
    assert not {w["pid"] for w in first["workers"]} & {w["pid"] for w in last["workers"]}
    assert all(w["compute_ms"] > 0 and w["wait_ms"] > 0 for w in last["workers"])
    assert "Computing" in (table := job.must("status")) and "Waiting" in table
    assert json.loads(job.must("status", "--json"))["layers"] == [6, 2]
    job.redis_cli("set", "finished", 1)
    job.finish()

    steps = job.steps()
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert [e["layers"] for e in job.events("generation_started")] == [[4, 4], [3, 5], [6, 2]]
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.1
    assert "No GPU found" in job.console()
    assert "[rank 3]" in job.output() and "elapsed time per iteration (ms)" in job.output()
    reference.check(MAIN_JOB, job.losses())
