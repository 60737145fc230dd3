"""Shifts of micro-batches in pretrain_gpt.py, against undisturbed runs."""

import os
import re
from pathlib import Path

import pytest
import torch

from tests.stock.examples import GPT3, LLAMA, MIXTRAL
from tests.stock.jobs import ON_ENGINE, checkout, compare, pids

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RECORDED = Path(__file__).with_name("recorded_gpt.py")
GRADIENT_TOLERANCE = 1e-4
OVERLAP = ("--use-distributed-optimizer", "--overlap-grad-reduce", "--overlap-param-gather")
EXPERTS = (
    *MIXTRAL.arguments,
    *("--num-layers", 2, "--mtp-num-layers", 1, "--moe-z-loss-coeff", 1e-2),
    *("--moe-router-load-balancing-type", "aux_loss", "seq_aux_loss"),
    *("--moe-aux-loss-coeff", 1e-2, 1e-2),
    *("--moe-router-score-function", "sigmoid", "--moe-router-enable-expert-bias"),
)


@pytest.fixture
def start(supervisor, tmp_path_factory):
    def start(ranks, *arguments, pp=1, name="node", engine=False, **env):
        paths = filter(
            None, [engine and str(ON_ENGINE), str(checkout()), os.environ.get("PYTHONPATH")]
        )
        cache = ("--data-cache-path", tmp_path_factory.getbasetemp() / "data-cache")
        layout = ("--pp", pp, "--nproc-per-node", ranks, "--mitigate", "off")
        env["PYTHONPATH"] = os.pathsep.join(paths)
        return supervisor(*layout, "--", RECORDED, *arguments, *cache, name=name, env=env)

    return start


def shift(job, *shifts):
    job.wait_running(step=2)
    for counts in shifts:
        job.must("rebalance", counts)
        assert job.advance(2)["micro_batches"] == [int(count) for count in counts.split(",")]
    return job


def stopped(job):
    job.stop()
    assert len(job.events("generation_started")) == 1
    return job


def uneven_steps(job):
    steps, plan = [], {}
    for step in job.steps():
        plan = step.get("plan", plan)
        if len(set(plan["micro_batches"])) > 1:
            steps.append(step["step"])
    return steps


def gradient_error(job, undisturbed, steps):
    """The largest relative error in any rank's gradient of a parameter, or in the routers' bias."""
    errors = []
    for step in steps:
        for path in undisturbed.folder.glob(f"tensors/{step}-*"):
            pairs = zip(
                torch.load(job.folder / "tensors" / path.name), torch.load(path), strict=True
            )
            errors += [(ours - theirs).norm() / (theirs.norm() + 1e-9) for ours, theirs in pairs]
    worst = float(torch.stack(errors).max())
    print(f"{len(steps)} uneven steps; the largest relative error of a gradient is {worst:.2g}")
    return worst


def assert_same_training(job, undisturbed, steps=None):
    compare(job, undisturbed)
    assert gradient_error(job, undisturbed, steps or uneven_steps(job)) < GRADIENT_TOLERANCE


def logged(job, name):
    return [float(value) for value in re.findall(rf"\| {name}: (\S+) ", job.output())]


def test_virtual_stages_shift_in_the_groups_of_their_schedule_and_across_a_live_move(start):
    # 11 and 5 micro-batches end in a short group, and each rank has two loaders.
    groups = ("--global-batch-size", 16, "--microbatch-group-size-per-virtual-pipeline-stage", 3)
    arguments = (*GPT3.arguments, *OVERLAP, *groups)
    job = start(4, *arguments, pp=2)
    workers = pids(job)
    refusal = job.command("rebalance", "9,7").stderr
    assert "groups of 3" in refusal and "that work are 8,8" in refusal
    at_first_split = uneven_steps(shift(job, "11,5"))
    job.must("repartition", GPT3.splits[0])
    assert job.advance(2)["micro_batches"] == [11, 5]
    assert pids(shift(job, "5,11", "8,8")) == workers
    job.stop()
    assert_same_training(job, start(4, *arguments, pp=2, name="undisturbed"), at_first_split)


def test_a_saved_shift_that_the_schedule_cannot_run_is_ignored(start):
    virtual = GPT3.arguments.index("--num-virtual-stages-per-pipeline-rank")
    plain = GPT3.arguments[:virtual] + GPT3.arguments[virtual + 2 :]
    last = max(stopped(shift(start(4, *plain, pp=2), "5,3")).losses())
    job = start(4, *GPT3.arguments, pp=2)
    assert job.wait_running(step=last + 3)["micro_batches"] == [4, 4]
    job.stop()
    assert [event["source"] for event in job.events("generation_started")] == ["disk"]


@pytest.mark.parametrize("more", [(), ("--calculate-per-token-loss",)], ids=["mean", "per token"])
def test_expert_groups_shift_as_wholes_and_keep_every_loss(start, more):
    job = start(4, *EXPERTS, *more)
    job.wait_running(step=2)
    assert "share experts" in job.command("rebalance", "3,1,2,2").stderr
    stopped(shift(job, "3,3,1,1", "1,1,3,3"))
    undisturbed = start(4, *EXPERTS, *more, name="undisturbed")
    assert_same_training(job, undisturbed)
    # With even shares, Megatron logs the z-loss of the last replica alone.
    for name, error in (("load_balancing_loss", 1e-5), ("mtp_1 loss", 1e-5), ("z_loss", 0.2)):
        ours = logged(job, name)
        assert len(ours) == len(job.losses())
        assert ours == pytest.approx(logged(undisturbed, name)[: len(ours)], rel=error)


def test_the_comparison_fails_with_any_loss_weighed_by_the_replicas_own_count(start):
    jobs = [
        stopped(shift(start(4, *EXPERTS, name=loss, MISWEIGH=loss), "3,3,1,1"))
        for loss in ("all", "router", "mtp")
    ]
    undisturbed = start(4, *EXPERTS, name="undisturbed")
    undisturbed.wait_running(step=max(uneven_steps(job)[0] for job in jobs) + 1)
    undisturbed.stop()
    for job in jobs:
        first = uneven_steps(job)[0]
        assert gradient_error(job, undisturbed, [first - 1]) < GRADIENT_TOLERANCE
        assert gradient_error(job, undisturbed, [first]) > 100 * GRADIENT_TOLERANCE


def test_experts_and_multi_token_prediction_shift_under_virtual_stages(start):
    layout = ("--num-layers", 4, "--pipeline-model-parallel-layout", "Et|t|t|tmL")
    arguments = (*EXPERTS, *layout, "--global-batch-size", 16)
    job = stopped(shift(start(8, *arguments, pp=2), "6,6,2,2"))
    assert_same_training(job, start(8, *arguments, pp=2, name="undisturbed"))


# Transformer Engine's attention takes no fp32.
ENGINE = (*LLAMA.arguments, "--num-layers", 2, "--bf16", "--seq-length", 32)
ENGINE += ("--max-position-embeddings", 32)


def test_context_parallel_groups_shift_as_wholes(start):
    arguments = (*ENGINE, "--context-parallel-size", 2)
    job = stopped(shift(start(4, *arguments, engine=True), "7,1", "3,5"))
    undisturbed = start(4, *arguments, name="undisturbed", engine=True)
    compare(job, undisturbed, tolerance=5e-3)
    # From then on, weights in bf16 round differently.
    assert gradient_error(job, undisturbed, uneven_steps(job)[:1]) < GRADIENT_TOLERANCE


def test_delayed_scaling_that_stays_within_a_replica_shifts(start):
    stopped(shift(start(2, *ENGINE, engine=True, AMAX_GROUP="tp"), "7,1", "3,5"))


@pytest.mark.parametrize(
    ("env", "finder"), [({}, "delayed scaling"), ({"UNSEEN": "1"}, "forward or backward pass")]
)
def test_a_reduction_over_replicas_that_no_argument_shows_is_refused(start, env, finder):
    job = start(2, *ENGINE, engine=True, AMAX_GROUP="all", **env)
    job.wait_running(step=2)
    assert f"{finder} reduces over replicas" in job.command("rebalance", "6,2").stderr
    job.advance(2)
    job.stop()
