"""Tell from Megatron's arguments which remedies a job cannot take, and why."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from failslow.protocol.actions import REFUSABLE, Action
from failslow.protocol.worker_messages import Assignment
from megatron_patches.adapters.megatron_lm import own_split

Refusals = dict[Action, str]

_RESTARTS: tuple[Action, ...] = ("restart", "repartition", "handover", "reassign")
_MOVES: tuple[Action, ...] = ("repartition", "handover")

# Arguments, any of which rules out the remedies when it is set.
_OBSTACLES: tuple[tuple[str, tuple[Action, ...], str], ...] = (
    ("perform_rl_step", (*_RESTARTS, "save"), "keeps rollouts between steps"),
    ("no_save_optim", ("save",), "leaves the optimizer out of its checkpoints"),
    ("use_torch_fsdp2 use_megatron_fsdp", _MOVES, "shards its weights across replicas (FSDP)"),
    ("use_tp_pp_dp_mapping", (*_MOVES, "reassign"), "orders its ranks its way"),
)
# What these set up on entering the training loop is tied to the first model, or cannot be repeated.
_TIED_TO_ONE_MODEL = ("use_pytorch_profiler", "optimizer_cuda_graph", "nccl_ub")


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
    if args.dataloader_type == "external":
        refuse(refusals, ["handover"], "only its own checkpoints hold its loader's position")
    if args.non_persistent_ckpt_type == "local":
        refuse(refusals, ["repartition", "reassign"], "its local checkpoints are tied to ranks")
    conclude(refusals, args)
    return refusals


def moves_live(args: Namespace, refusals: Refusals) -> bool:
    tied = any(getattr(args, name, False) for name in _TIED_TO_ONE_MODEL)
    graphs = args.cuda_graph_impl != "none"
    return not (tied or graphs or refusals.keys() & {"handover", "repartition", "restart"})


def conclude(refusals: Refusals, args: Namespace) -> None:
    if (tied := own_split.ties(args)) and not moves_live(args, refusals):
        # Each save would have to be made at the script's own split.
        why = refusals.get("handover", "its model cannot be built anew in the running workers")
        refuse(refusals, ["repartition"], f"{tied}, and {why}")
    if "save" in refusals and "handover" in refusals:
        refuse(refusals, _RESTARTS, f"{refusals['save']}, and {refusals['handover']}")


def saves_in_ckpt_dir(args: Namespace, assignment: Assignment) -> bool:
    folder = assignment.job.ckpt_dir
    return bool(args.save) and folder.resolve() == Path(args.save).resolve()


def describe(refusals: Refusals) -> str:
    by_reason: dict[str, list[str]] = {}
    for remedy, reason in refusals.items():
        by_reason.setdefault(reason, []).append(_in_words(remedy))
    offered = ", ".join(_in_words(each) for each in REFUSABLE if each not in refusals)
    refused = (f" No {', '.join(remedies)}: {why}." for why, remedies in by_reason.items())
    return f"This Megatron job can take: {offered or 'no remedy'}." + "".join(refused)


def _in_words(remedy: Action) -> str:
    return "memory restart" if remedy == "handover" else remedy
