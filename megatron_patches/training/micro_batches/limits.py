"""Tell from a job's settings which shifts of micro-batches a job can take."""

import math

from failslow.topology.layout import Topology
from failslow.topology.split import ShiftLimits
from megatron_patches.training.features import Configs

# Settings, any of which rules out a shift when it is set. Some exist in newer releases only.
_OBSTACLES = (
    ("perform_rl_step", "keeps rollouts between steps"),
    ("use_torch_fsdp2 use_megatron_fsdp", "shards its weights across replicas (FSDP)"),
    ("use_tp_pp_dp_mapping", "orders its ranks its way"),
    (
        "hybrid_context_parallel dynamic_context_parallel sequence_packing_scheduler",
        "forms its micro-batches anew in each step",
    ),
    ("step_batch_size_schedule", "changes its batch size as it goes"),
    ("decrease_batch_size_if_needed", "may drop samples of a batch"),
    ("iterations_to_skip", "skips steps by reading an even share of samples"),
    (
        "defer_embedding_wgrad_compute fine_grained_activation_offloading moe_paged_stash",
        "buffers a fixed number of micro-batches",
    ),
)


def find_limits(configs: Configs, topology: Topology) -> ShiftLimits:
    together = 1
    if configs.has_experts:
        # A set of experts lies on neighbouring ranks, as a replica's part of a stage does.
        spread = configs.expert_model_parallel_size * configs.expert_tensor_parallel_size
        together = math.lcm(spread, topology.shards) // topology.shards
    if topology.chunks == 1:
        return ShiftLimits(together)
    group = configs.microbatch_group_size_per_vp_stage or topology.pp
    return ShiftLimits(together, least=topology.pp, group=group)


def find_obstacle(configs: Configs, topology: Topology) -> str | None:
    """Why the job can take no shift at all."""
    for names, reason in _OBSTACLES:
        if name := configs.first_set(names):
            return f"it {reason} ({name} is set)"
    if configs.graphs:
        return "its CUDA graphs hold a fixed number of micro-batches"
    if configs.dataloader_type not in (None, "single"):
        return f"its loader is {configs.dataloader_type}, not single"
    if find_limits(configs, topology).together == topology.dp > 1:
        return "all its replicas share one set of experts, and meet there in each micro-batch"
    return _scaling_obstacle(configs) or _router_obstacle(configs)


def _scaling_obstacle(configs: Configs) -> str | None:
    if not configs.fp8 or configs.fp8_recipe != "delayed":
        return None
    # Megatron has no flag for this, but takes it from a script's own arguments.
    if not configs.tp_only_amax_red:
        return (
            "FP8's delayed scaling reduces over replicas in each micro-batch. Choose another "
            "--fp8-recipe, or let the script set tp_only_amax_red in its arguments"
        )
    if configs.fp8_param_gather:
        # The history that a scale comes from advances with each micro-batch.
        return "with delayed scaling, --fp8-param-gather needs the same scales on all replicas"
    return None


def _router_obstacle(configs: Configs) -> str | None:
    if not configs.has_experts:
        return None
    kinds = configs.moe_router_load_balancing_type
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if "global_aux_loss" in kinds:
        return "its global_aux_loss reduces over replicas in each micro-batch"
    scope = configs.moe_router_quantile_balancing_estimation_scope
    if "quantile_balancing" in kinds and scope != "global_batch":
        return "its quantile_balancing weighs replicas equally, whatever their micro-batches"
    return None
