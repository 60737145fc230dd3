"""Tell from Megatron's arguments which remedies a job cannot take, and why."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from failslow.protocol.actions import REFUSABLE, Action
from failslow.protocol.worker_messages import Assignment

Refusals = dict[Action, str]

_RESTARTS: tuple[Action, ...] = ("restart", "repartition", "handover", "reassign")
_MOVES: tuple[Action, ...] = ("repartition", "handover", "rebalance")

# Arguments, any of which rules out the remedies when it is set.
_OBSTACLES: tuple[tuple[str, tuple[Action, ...], str], ...] = (
    ("perform_rl_step", (*_RESTARTS, "save", "rebalance"), "keeps rollouts between steps"),
    ("no_save_optim", ("save",), "leaves the optimizer out of its checkpoints"),
    ("use_torch_fsdp2 use_megatron_fsdp", _MOVES, "shards its weights across replicas (FSDP)"),
    ("virtual_pipeline_model_parallel_size", _MOVES, "has virtual pipeline stages"),
    ("use_tp_pp_dp_mapping", ("repartition", "rebalance", "reassign"), "orders its ranks its way"),
    ("mtp_num_layers", ("repartition",), "has multi-token prediction layers"),
    ("num_experts", ("rebalance",), "has experts, which meet across replicas in each micro-batch"),
    ("fp8 fp4", ("handover",), "keeps scaling state inside Transformer Engine"),
    (
        "use_precision_aware_optimizer optimizer_cpu_offload optimizer_cuda_graph",
        ("handover",),
        "keeps its optimizer's state in a special form",
    ),
    (
        "hybrid_context_parallel dynamic_context_parallel sequence_packing_scheduler",
        ("rebalance",),
        "forms its micro-batches anew in each step",
    ),
    ("step_batch_size_schedule", ("rebalance",), "changes its batch size as it goes"),
    ("decrease_batch_size_if_needed", ("rebalance",), "may drop samples of a batch"),
    ("iterations_to_skip", ("rebalance",), "skips steps by reading an even share of samples"),
    ("defer_embedding_wgrad_compute", ("rebalance",), "buffers a fixed number of micro-batches"),
)


def refuse(refusals: Refusals, remedies: Iterable[Action], reason: str) -> None:
    """The first reason for each remedy stands."""
    for remedy in remedies:
        refusals.setdefault(remedy, reason)


def from_arguments(args: Namespace, assignment: Assignment) -> Refusals:
    """`args` have been validated."""
    job, refusals = assignment.job, Refusals()
    if job.kind != "megatron":
        why = "the script does not import pretrain itself, so its layout and --save were not known"
        refuse(refusals, (*_RESTARTS, "save"), why)
    if not args.save:
        refuse(refusals, ["save"], "it has no --save")
    elif not saves_in_ckpt_dir(args, assignment):
        refuse(refusals, ["save"], "its --save is not on its command line or in --ckpt-dir")
    elif not assignment.launch.shared_checkpoints:
        refuse(refusals, ["save"], "its nodes do not share the --save folder")
    if job.settings.launcher != "direct":
        refuse(refusals, ["reassign"], f"{job.settings.launcher} places its ranks")

    for names, remedies, reason in _OBSTACLES:
        if name := next((name for name in names.split() if getattr(args, name, None)), None):
            refuse(refusals, remedies, f"it {reason} ({name} is set)")
    experts_split = (args.expert_model_parallel_size, args.expert_tensor_parallel_size)
    if args.num_experts and experts_split != (1, args.tensor_model_parallel_size):
        refuse(refusals, ["handover"], "it uses expert parallelism")
    if args.optimizer != "adam":
        refuse(refusals, ["handover"], f"its optimizer is {args.optimizer}, not adam")
    if args.context_parallel_size > 1:
        refuse(refusals, ["rebalance"], "it uses context parallelism")
    if args.cuda_graph_impl != "none":
        refuse(refusals, ["rebalance"], "its CUDA graphs hold a fixed number of micro-batches")
    if args.dataloader_type == "external":
        refuse(refusals, ["handover"], "only its own checkpoints hold its loader's position")
    if args.dataloader_type not in (None, "single"):
        refuse(refusals, ["rebalance"], f"its loader is {args.dataloader_type}, not single")
    if args.ckpt_format != "torch_dist":
        why = f"checkpoints in --ckpt-format {args.ckpt_format} do not load at another split"
        refuse(refusals, ["repartition"], why)
    if args.use_precision_aware_optimizer:
        why = "its precision-aware optimizer loads a checkpoint only at the split that wrote it"
        refuse(refusals, ["repartition"], why)
    if args.non_persistent_ckpt_type == "local":
        refuse(refusals, ["repartition", "reassign"], "its local checkpoints are tied to ranks")
    conclude(refusals)
    return refusals


def conclude(refusals: Refusals) -> None:
    if "save" in refusals and "handover" in refusals:
        refuse(refusals, _RESTARTS, f"{refusals['save']}, and {refusals['handover']}")


def saves_in_ckpt_dir(args: Namespace, assignment: Assignment) -> bool:
    folder = assignment.job.ckpt_dir
    return bool(args.save) and folder.resolve() == Path(args.save).resolve()


def describe(refusals: Refusals) -> str:
    by_reason: dict[str, list[str]] = {}
    for remedy, reason in refusals.items():
        by_reason.setdefault(reason, []).append(remedy)
    offered = ", ".join(remedy for remedy in REFUSABLE if remedy not in refusals) or "no remedy"
    refused = (f" No {', '.join(remedies)}: {why}." for why, remedies in by_reason.items())
    return f"This Megatron job can take: {offered}." + "".join(refused)
