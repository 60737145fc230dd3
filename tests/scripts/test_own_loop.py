"""A trainer with its own loop over real megatron-core, whose backward pass calls the engine."""

import json
from pathlib import Path

import pytest

from tests.scripts.test_hooks import measurements
from tests.scripts.test_unchanged import named_ranks, wait_for_steps

SCRIPT = Path(__file__).with_name("own_loop_script.py")
EVALUATION_STEP, TOKENS = 4, 16
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "options", "topology", "layers"),
    [
        (2, ("--stages", 2), (1, 2, 1), [[0, 1], [2]]),
        pytest.param(2, ("--shards", 2, "--api"), (2, 1, 1), None, marks=slow),
        pytest.param(2, ("--torch-optimizer",), (1, 1, 2), [[0, 1, 2]] * 2, marks=slow),
    ],
    ids=["pipeline", "api", "torch_optimizer"],
)
def test_every_step_is_counted_and_the_slow_rank_is_named(
    supervisor, ranks, options, topology, layers
):
    job = supervisor("--nproc-per-node", ranks, "--", SCRIPT, *options)
    wait_for_steps(job, 15)
    workers = job.wait_running()["workers"]
    assert layers in (None, [worker["layers"] for worker in workers])
    (job.folder / "slow").touch()
    job.wait_for(lambda: [1] in named_ranks(job), "rank 1 to be named")
    assert "loop of its own" in job.command("reassign", "1,0").stderr
    (job.folder / "finish").touch()
    job.finish()

    steps = job.steps()
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert f"made {len(steps)} steps" in job.output() and "failslow:" not in job.output()
    assert [step["step"] for step in steps if not step["routine"]] == [1, EVALUATION_STEP]
    run = json.loads((job.run_folder / "run.json").read_text())
    assert run["layout"] == dict(zip(("tp", "pp", "dp"), topology, strict=True))
    rows = measurements(job)[10]
    for column in ("forward_ms", "backward_ms", "layer_ms", "optimizer_ms", "data_ms", "host_ms"):
        assert (rows[column] > 0).all(), column
    assert (rows["tokens"] == TOKENS).all() and (rows["layer_ms"] < rows["compute_ms"]).all()


@slow
def test_megatrons_own_collectives_are_taken_out_of_a_gpus_times(supervisor):
    script, env = (SCRIPT, "--shards", 2, "--events"), {"PYTHONPATH": str(SCRIPT.parents[2])}
    job = supervisor("--nproc-per-node", 2, "--", *script, env=env)
    wait_for_steps(job, 35)
    (job.folder / "slow").touch()
    job.wait_for(lambda: [1] in named_ranks(job), "rank 1 to be named")
    step, rows = max(measurements(job).items())
    healthy, sick = rows
    assert sick["layer_ms"] > 2 * healthy["layer_ms"] and healthy["wait_ms"] > sick["wait_ms"]
    own_ms = job.steps()[step - 2]["time_ms"]
    assert rows["sampled_step_ms"].mean() == pytest.approx(own_ms, rel=0.01)


@slow
def test_a_hang_names_the_rank_that_never_came(supervisor):
    job = supervisor("--nproc-per-node", 2, "--hang-timeout", 10, "--", SCRIPT, "--stages", 2)
    wait_for_steps(job, 5)
    (job.folder / "hang").touch()
    job.finish(1)
    assert [event["ranks"] for event in job.events("hang_detected")] == [[1]]
