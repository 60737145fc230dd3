"""Whole jobs on real GPUs, of which one is enough. `make test-slow` runs them on the CPU.

A trial checks only results, so on GPUs all trials run side by side.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.gpu.machine import Machine
from tests.harness import TINY
from tests.jobs.test_main_job import ask
from tests.stock import jobs as stock

pytestmark = pytest.mark.timeout(1800)

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
EXAMPLE = Path(__file__).parents[2] / "examples/char_gpt.py"
WITHOUT_APEX_OR_TRANSFORMER_ENGINE = (
    *("--transformer-impl", "local", "--no-persist-layer-norm", "--no-rope-fusion"),
    *("--no-gradient-accumulation-fusion", "--no-masked-softmax-fusion"),
)


def bundled(machine, tp, pp, precision, dp=1):
    # Ranks that share a GPU wait for their turn in every collective, so they get few of those.
    # One rank gets long steps, or it would make thousands, over which the kernels' noise adds up.
    batch = 256 if machine.on_gpu and tp * pp * dp == 1 else 16
    if precision == "fp16" and not machine.on_gpu:
        precision = "fp32"
    return (
        *(*TINY, "--preset", "cpu", "--pace-ms", 0 if machine.on_gpu else 10),
        # Over a thousand tokens, bf16's rounding averages out well below the tolerance.
        *("--seq-length", 64, "--micro-batch-size", 8, "--global-batch-size", batch),
        *("--hsize", 64, "--lr", 3e-4, "--min-lr", 0),
        *("--tp", tp, "--pp", pp, "--nproc-per-node", tp * pp * dp, "--precision", precision),
    )


def main_job_takes_ten_123_two_321_and_a_stop(machine):
    arguments = bundled(machine, 2, 2, "fp16")
    job = machine.start(*arguments)
    job.wait_running(step=3)
    # Every third request leaves the layers as they are.
    requests = list(zip([123] * 5 + [321] + [123] * 5 + [321], [1, 3, 3, 2, 1, 1] * 2, strict=True))
    for control, first in requests:
        ask(job, control, pp_num_layers_0=first, pp_num_layers_1=4 - first)
        assert job.advance(1)["layers"] == [first, 4 - first]
    job.stop()
    starts = job.events("generation_started")[1:]
    assert [event["source"] == "disk" for event in starts] == [c == 321 for c, _ in requests]
    for trouble in ("hang_detected", "worker_failed", "request_refused", "probe_silent"):
        assert not job.events(trouble)
    machine.check_losses(job, arguments)
    assert job.steps()[-1]["loss"] < job.steps()[0]["loss"]


def one_rank_restarts_both_ways_and_is_measured(machine, precision):
    arguments = bundled(machine, 1, 1, precision)
    job = machine.start(*arguments, "--preflight")
    (worker,) = job.wait_running(step=10)["workers"]
    if machine.on_gpu:
        assert worker["gpu_clock_mhz"] > 0 and worker["memory_free_mb"] > 0
    job.wait_for(lambda: job.wait_running()["workers"][0]["compute_ms"], "a sampled step")
    assert job.events("preflight")[0]["matmul_ms"]["0"] > 0
    job.must("restart")
    job.must("restart", "--disk")
    job.advance(10)
    job.stop()
    assert not job.events("telemetry_off") and "measurements are off" not in job.output()
    machine.check_losses(job, arguments)


def one_rank_in_fp16(machine):
    one_rank_restarts_both_ways_and_is_measured(machine, "fp16")


def one_rank_in_bf16(machine):
    one_rank_restarts_both_ways_and_is_measured(machine, "bf16")


def the_comparison_fails_when_adams_state_is_dropped(machine):
    arguments = bundled(machine, 1, 1, "bf16")
    job = machine.start(*arguments, env={"PYTHONPATH": str(Path(__file__).with_name("forgetful"))})
    job.wait_running(step=10)
    job.must("restart")
    job.advance(10)
    job.stop()
    assert "Adam's state is dropped" in job.output()
    with pytest.raises(AssertionError, match="The loss is off by"):
        machine.check_losses(job, arguments)


def two_ranks_move_layers_and_swap_places(machine):
    arguments = bundled(machine, 1, 2, "bf16")
    job = machine.start(*arguments, "--device-timing")
    job.wait_running(step=10)
    job.must("repartition", "1,3")
    job.must("reassign", "1,0")
    job.must("repartition", "3,1", "--disk")
    job.advance(10)
    job.stop()
    assert not job.events("probe_silent")
    machine.check_losses(job, arguments)


def pretrain_gpt_moves_layers(machine):
    script = (stock.checkout() / "pretrain_gpt.py", *stock.MODEL, *stock.SAVING)
    script += ("--global-batch-size", 4, "--data-cache-path", machine.folder / "data-cache")
    arguments = ("--pp", 2, "--nproc-per-node", 2, "--mitigate", "off", "--", *script)
    arguments += WITHOUT_APEX_OR_TRANSFORMER_ENGINE
    job = machine.start(*arguments)
    job.wait_running(step=3)
    job.must("repartition", "1,3")
    job.must("repartition", "3,1", "--disk")
    assert stock.layers(job) == [[0, 1, 2], [3]]
    job.advance(10)
    job.stop()
    machine.check_losses(job, arguments)


def a_plain_script_trains_on_two_ranks(machine):
    text = machine.folder / "text.txt"
    text.write_text("a slow rank holds up all its peers. " * 500)
    job = machine.start("--nproc-per-node", 2, "--", EXAMPLE, text, "--steps", 20)
    job.finish()
    assert len(job.steps()) == 20 and "failslow:" not in job.output()


TRIALS = [
    main_job_takes_ten_123_two_321_and_a_stop,
    one_rank_in_fp16,
    one_rank_in_bf16,
    the_comparison_fails_when_adams_state_is_dropped,
    two_ranks_move_layers_and_swap_places,
    pretrain_gpt_moves_layers,
    a_plain_script_trains_on_two_ranks,
]


@pytest.fixture(scope="module", params=DEVICES)
def machine(request, tmp_path_factory):
    machine = Machine(request.param, tmp_path_factory.mktemp(request.param))
    yield machine
    machine.close()


@pytest.fixture(scope="module")
def running(request, machine):
    """On GPUs, the trials that were selected, all started at once."""
    selected = [
        item.callspec.params["trial"]
        for item in request.session.items
        if getattr(item, "function", None) is test_trial and item.get_closest_marker("gpu")
    ]
    with ThreadPoolExecutor(len(TRIALS)) as pool:
        yield {trial: pool.submit(trial, machine) for trial in selected if machine.on_gpu}
        machine.close()


@pytest.mark.parametrize("trial", TRIALS)
def test_trial(machine, running, trial):
    if trial in running:
        running[trial].result()
    else:
        trial(machine)


def test_a_slowed_rank_is_named(machine):
    """It depends on timings, so it comes last and runs alone."""
    larger = ("--hsize", 512, "--heads", 8, "--vocab-size", 4096) if machine.on_gpu else ()
    arguments = (*bundled(machine, 1, 1, "fp16", dp=2), *larger, "--global-batch-size", 32)
    job = machine.start(*arguments, "--allow-inject")
    job.wait_running(step=200 if machine.on_gpu else 40)
    job.must("inject", "--rank", 1, "--factor", 3, "--seconds", 0)
    job.wait_for(lambda: any(e["ranks"] == [1] for e in job.events("slowdown_detected")), "rank 1")
    job.stop()
