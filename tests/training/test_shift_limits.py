"""Which shifts a job's arguments allow."""

import os
import subprocess
import sys
from argparse import Namespace

import pytest

from failslow.topology.layout import Topology
from failslow.topology.split import ShiftLimits
from megatron_patches.training.features import Configs
from megatron_patches.training.micro_batches.limits import find_limits, find_obstacle
from tests.stock.jobs import checkout

DEFAULTS = {
    "num_experts": None,
    "expert_model_parallel_size": 1,
    "expert_tensor_parallel_size": 1,
    "moe_router_load_balancing_type": "aux_loss",
    "microbatch_group_size_per_vp_stage": None,
    "cuda_graph_impl": "none",
    "dataloader_type": "single",
    "fp8": None,
    "fp8_recipe": "delayed",
    "fp8_param_gather": False,
}
QUANTILES = {"num_experts": 8, "moe_router_load_balancing_type": "quantile_balancing"}


def arguments(**given):
    return Configs(Namespace(**DEFAULTS | given))


@pytest.mark.parametrize(
    ("tp", "cp", "ep", "expert_tp"),
    [(1, 1, 4, 1), (2, 1, 4, 2), (2, 1, 4, 1), (2, 2, 4, 1), (4, 1, 2, 1), (2, 1, 3, 1)],
)
def test_replicas_go_together_exactly_where_megatron_gives_them_one_set_of_experts(
    tp, cp, ep, expert_tp
):
    from megatron.core.parallel_state import RankGenerator

    topology = Topology(tp=tp, cp=cp, dp=12, pp=2, ep=ep)
    copies = topology.shards * topology.dp // (ep * expert_tp)
    groups = RankGenerator(expert_tp, ep, copies, 2, 1, "tp-cp-ep-dp-pp").get_ranks("tp-ep")
    args = arguments(
        num_experts=12, expert_model_parallel_size=ep, expert_tensor_parallel_size=expert_tp
    )

    def keeps_groups_whole(size):
        return all(len({topology.replica_of(r) // size for r in ranks}) == 1 for ranks in groups)

    assert find_limits(args, topology).together == next(filter(keeps_groups_whole, range(1, 13)))


@pytest.mark.parametrize(
    ("chunks", "group", "limits"),
    [
        (1, 6, ShiftLimits()),
        (2, None, ShiftLimits(least=4, group=4)),
        (2, 6, ShiftLimits(least=4, group=6)),
    ],
)
def test_only_the_interleaved_schedule_limits_the_counts(chunks, group, limits):
    args = arguments(microbatch_group_size_per_vp_stage=group)
    assert find_limits(args, Topology(pp=4, dp=2, chunks=chunks)) == limits


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"fp8": "hybrid"}, "another --fp8-recipe"),
        ({"fp8": "hybrid", "tp_only_amax_red": True, "fp8_param_gather": True}, "same scales"),
        ({"use_megatron_fsdp": True}, "FSDP"),
        ({"use_torch_fsdp2": True}, "FSDP"),
        ({"dataloader_type": "cyclic"}, "cyclic"),
        ({"cuda_graph_impl": "local"}, "CUDA graphs"),
        ({"hybrid_context_parallel": True}, "anew"),
        ({"fine_grained_activation_offloading": True}, "fixed number"),
        ({"num_experts": 8, "expert_model_parallel_size": 4}, "one set of experts"),
        (
            {"num_experts": 8, "moe_router_load_balancing_type": ["aux_loss", "global_aux_loss"]},
            "global_aux_loss",
        ),
        (QUANTILES, "quantile_balancing"),
    ],
)
def test_a_shift_that_would_hang_or_change_the_training_is_refused(given, reason):
    assert reason in find_obstacle(arguments(**given), Topology(dp=4))


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"fp8": "hybrid", "tp_only_amax_red": True},
        {"fp8": "e4m3", "fp8_recipe": "blockwise", "fp8_param_gather": True},
        {"num_experts": 8, "expert_model_parallel_size": 4},
        QUANTILES | {"moe_router_quantile_balancing_estimation_scope": "global_batch"},
    ],
)
def test_other_jobs_may_shift(given):
    assert find_obstacle(arguments(**given), Topology(pp=2, dp=4, cp=2, chunks=2)) is None


PARSE = """
import sys
from megatron.training.arguments import parse_args
from failslow.topology.layout import Topology
from megatron_patches.training.features import Configs
from megatron_patches.training.micro_batches.limits import find_obstacle

for flags in sys.argv[1:]:
    sys.argv = ["pretrain_gpt.py", *flags.split()]
    print("obstacle:", find_obstacle(Configs(parse_args()), Topology(pp=2, dp=4, chunks=2)))
"""


@pytest.mark.slow
def test_the_arguments_are_those_of_megatrons_own_parser():
    experts = "--num-experts 8 --expert-tensor-parallel-size 1"
    reasons = {
        "--fp8-format hybrid": "delayed scaling",
        "--fp8-format e4m3 --fp8-recipe blockwise": "None",
        f"{experts} --expert-model-parallel-size 2": "None",
        f"{experts} --expert-model-parallel-size 4": "one set of experts",
        f"{experts} --moe-router-load-balancing-type global_aux_loss": "global_aux_loss",
        "--use-megatron-fsdp": "FSDP",
        "--cuda-graph-impl local": "CUDA graphs",
        "--fine-grained-activation-offloading": "fixed number",
        "--hybrid-context-parallel": "anew",
    }
    paths = os.pathsep.join(filter(None, [str(checkout()), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, "-c", PARSE, *reasons], os.environ | {"PYTHONPATH": paths}
    output = subprocess.check_output(command, env=env, text=True)
    said = [line for line in output.splitlines() if line.startswith("obstacle:")]
    for reason, line in zip(reasons.values(), said, strict=True):
        assert reason in line
