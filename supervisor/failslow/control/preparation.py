"""Check a request while the workers still train, and choose how to carry it out.

These functions change nothing. They raise Refusal for what cannot be done.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from failslow.config.job import Job
from failslow.control.state import ControllerState, Ending
from failslow.errors import Refusal
from failslow.protocol.actions import NODE_MOVES, RESTARTS, Action
from failslow.protocol.capabilities import TrainerInfo
from failslow.protocol.orders import Stop
from failslow.protocol.reports import NodeStatus
from failslow.protocol.requests import Request
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

REQUEUE_EXIT_CODE = 75
# Beside the state itself: its index, and the buffers of a transfer.
_STATE_MARGIN = 1.1
_SPARE_BYTES = 1 << 20


@dataclass(frozen=True)
class Preparation:
    target: Plan | None
    stop: Stop = Stop.NO
    """How the workers put their state away. With NO they change in place."""
    reason: str = ""
    detour: str = ""
    """Why the disk is used, though memory was asked for."""
    ending: Ending | None = None
    """The job saves and exits instead."""


def prepare(
    job: Job, state: ControllerState, request: Request, nodes: Sequence[NodeStatus], spares: int
) -> Preparation:
    if not state.trainer_info:
        raise Refusal("This script is not known to save and resume, so it is left alone")
    check(request, state.plan, state.trainer_info)
    if request.source == "planner" and state.operator_pinned:
        raise Refusal("An operator's plan holds until `failslow release`")
    target = request.applied_to(state.plan)
    if request.action == "rebalance":
        return Preparation(target)
    if problem := max(node.cannot_warm for node in nodes):
        raise Refusal(f"New workers could not be started. Their imports failed: {problem}")
    if request.action in RESTARTS:
        return _prepare_restart(job, state, request, nodes, target)
    return _prepare_node_move(job, state, request, nodes, spares, target)


def _prepare_restart(
    job: Job, state: ControllerState, request: Request, nodes: Sequence[NodeStatus], target: Plan
) -> Preparation:
    refusals = state.capabilities.refusals
    asked = f"the {'planner' if request.source == 'planner' else 'operator'} asked"
    if request.disk:
        purpose = "A restart through the disk"
    elif obstacle := refusals.get("handover") or memory_shortage(
        nodes, state.topology, state.plan, target, job.device == "cpu"
    ):
        purpose = f"The state cannot wait in memory ({obstacle}), and the disk"
    else:
        return Preparation(target, Stop.HAND_OVER, f"{asked}, in memory")
    if "save" in refusals:
        raise Refusal(f"{purpose} cannot be used: {refusals['save']}")
    _require_shared_folder(state, purpose)
    detour = "" if request.disk else f"{purpose} is used in its place"
    return Preparation(target, Stop.SAVE, f"{asked}, on disk", detour)


def _prepare_node_move(
    job: Job,
    state: ControllerState,
    request: Request,
    nodes: Sequence[NodeStatus],
    spares: int,
    target: Plan,
) -> Preparation:
    if not request.nodes or not all(0 <= node < len(nodes) for node in request.nodes):
        raise Refusal(f"There is no node {list(request.nodes)}: ranks go up to {len(nodes) - 1}")
    if why := state.capabilities.refusals.get("save"):
        raise Refusal(f"Moving off a node needs a checkpoint: {why}")
    _require_shared_folder(state, "Moving off a node")
    if request.action == "replace" and spares >= len(request.nodes):
        return Preparation(target, Stop.SAVE, f"node(s) {list(request.nodes)} were drained")
    if not job.settings.allow_requeue:
        raise Refusal(
            "No spare that shares the checkpoint folder is waiting. Start a supervisor with "
            "--spare, or the job with --allow-requeue"
        )
    hosts = tuple(nodes[node].host for node in request.nodes)
    reason = f"To be requeued without {', '.join(hosts)}"
    ending = Ending(code=REQUEUE_EXIT_CODE, reason=reason, excluded_hosts=hosts)
    return Preparation(None, ending=ending)


def _require_shared_folder(state: ControllerState, purpose: str) -> None:
    if not (state.order.launch and state.order.launch.shared_checkpoints):
        raise Refusal(f"{purpose} needs a --ckpt-dir that all nodes share")


def memory_shortage(
    nodes: Sequence[NodeStatus], topology: Topology, old: Plan, new: Plan, on_cpu: bool
) -> str | None:
    """Why the state could not wait in memory during a restart from `old` to `new`."""
    per_node = topology.world_size // len(nodes)
    for index, node in enumerate(nodes):
        state = needed = int(node.workers.state_bytes * _STATE_MARGIN) + _SPARE_BYTES
        if on_cpu and old.layers:
            # The new workers' own layers come out of the same memory.
            slots = range(index * per_node, (index + 1) * per_node)
            before, after = (
                sum(
                    topology.layers_by_stage(plan.layers)[topology.stage_of(plan.rank_in(slot))]
                    for slot in slots
                )
                for plan in (old, new)
            )
            needed += int(state * max(0, after / before - 1))
        for what, size, room in (
            ("shared memory", state, node.shm_room),
            ("memory within its limit", needed, node.memory_room),
        ):
            if size > room:
                return f"node {index} needs {size >> 20} MiB of {what} and has {room >> 20}"
    return None


def _check_counts(new: Sequence[int], old: Sequence[int], unit: str, holder: str) -> None:
    if not old:
        raise Refusal(f"This job's {unit} cannot be moved, as failslow has no hooks for them")
    if len(new) != len(old):
        raise Refusal(f"{list(new)} has {len(new)} entries, but the job has {len(old)} {holder}(s)")
    if min(new) < 1:
        raise Refusal(f"{list(new)} leaves a {holder} empty: each needs at least one of the {unit}")
    if sum(new) != sum(old):
        raise Refusal(f"{list(new)} adds up to {sum(new)} {unit}, but the job has {sum(old)}")


def check(request: Request, plan: Plan, trainer_info: TrainerInfo) -> None:
    """Refuse what this trainer could never take."""
    change, needs = request.change, list[Action]()
    if request.action in (*RESTARTS, *NODE_MOVES):
        needs.append("restart")
    if change.layers and change.layers != plan.layers:
        needs.append("repartition")
    if change.micro_batches and change.micro_batches != plan.micro_batches:
        needs.append("rebalance")
    if request.applied_to(plan).placement != plan.placement:
        needs.append("reassign")
    for remedy in needs:
        if remedy in trainer_info.capabilities.refusals:
            raise Refusal(
                f"This job cannot take a {remedy}: {trainer_info.capabilities.refusals[remedy]}"
            )
    if change.layers:
        _check_counts(change.layers, plan.layers, "layers", "stage")
    if change.micro_batches or request.action == "rebalance":
        _check_counts(change.micro_batches, plan.micro_batches, "micro-batches", "replica")
    if change.placement and sorted(change.placement) != list(
        range(trainer_info.topology.world_size)
    ):
        raise Refusal("A placement must give each rank a slot of its own")
