"""Take requests one at a time, check them while the workers still train, and carry them out."""

import dataclasses
from collections.abc import Callable, Sequence

from failslow.config.job import Job
from failslow.control import request_checks
from failslow.control.lifecycle import Lifecycle
from failslow.control.membership import NodeMembership
from failslow.control.state import ControllerState, Ending, JobState
from failslow.errors import Refusal
from failslow.protocol.orders import Drill, Stop
from failslow.protocol.reports import NodeStatus
from failslow.protocol.requests import Request
from failslow.runlog.event_log import EventLog
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

REQUEUE_EXIT_CODE = 75
_LONGEST_QUEUE = 64
# Beside the state itself: its index, and the buffers of a transfer.
_STATE_MARGIN = 1.1
_SPARE_BYTES = 1 << 20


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
                sum(plan.layers[topology.stage_of(plan.rank_in(slot))] for slot in slots)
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


class Dispatcher:
    def __init__(
        self,
        job: Job,
        state: ControllerState,
        membership: NodeMembership,
        lifecycle: Lifecycle,
        event_log: EventLog,
        answer: Callable[[Request, str | None, bool], None],
    ) -> None:
        """`answer` takes the request, why it was refused if so, and whether memory ran out."""
        self._job, self._state, self._membership = job, state, membership
        self._lifecycle, self._event_log, self._answer = lifecycle, event_log, answer

    def submit(self, request: Request, now: float) -> None:
        state = self._state
        try:
            if state.job_state in (JobState.FINISHING, JobState.ENDED):
                raise Refusal("Training is over")
            if request.action == "stop":
                state.stops.append(request)
                # A script that can only be signalled may never stop.
                can_be_asked = (
                    "stop" not in state.trainer_info.refusals if state.trainer_info else False
                )
                deadline = None if can_be_asked else now + self._job.settings.grace
                reason = "Stopped by the operator"
                self._lifecycle.end(Ending(code=0, reason=reason, deadline=deadline))
            elif request.action == "inject":
                self._inject(request, now)
                self._answer(request, None, False)
            elif len(state.queue) >= _LONGEST_QUEUE:
                raise Refusal(f"{_LONGEST_QUEUE} requests are already waiting. Try again later")
            else:
                if state.trainer_info:
                    request_checks.check(request, state.plan, state.trainer_info)
                state.queue.append(request)
        except Refusal as refusal:
            self.refuse(request, str(refusal))

    def refuse(self, request: Request, reason: str, out_of_memory: bool = False) -> None:
        self._event_log.event("request_refused", f"Refused: {reason}", "warning", reason=reason)
        self._answer(request, reason, out_of_memory)

    def settle(self, refusal: str | None, out_of_memory: bool = False) -> None:
        """The active request is over. A refusal also answers the stops, if the job goes on."""
        request, self._state.active = self._state.active, None
        if request and refusal:
            self.refuse(request, refusal, out_of_memory)
        elif request:
            self._answer(request, None, False)
        while refusal and self._state.stops and not self._state.ending:
            self.refuse(self._state.stops.pop(), refusal)

    def close(self) -> None:
        """The job has ended: answer whoever still waits."""
        state = self._state
        ended_well = state.order.exit_code != 1
        for request in state.stops:
            self._answer(request, None if ended_well else state.order.exit_reason, False)
        if state.active and state.order.exit_code == REQUEUE_EXIT_CODE:
            self.settle(None)
        waiting = [*filter(None, [state.active]), *state.queue]
        state.stops, state.queue, state.active = [], [], None
        for request in waiting:
            self.refuse(request, f"The job ended first: {state.order.exit_reason}")

    def end_drills_on(self, node: int) -> None:
        drills, size = self._state.drills, self._job.nproc_per_node
        kept = [each for each in drills if all(slot // size != node for slot in each[0].slots)]
        if kept != drills:
            self._set_drills(kept)

    def tick(self, now: float) -> None:
        state = self._state
        if any(until and until <= now for _, until in state.drills):
            self._set_drills([each for each in state.drills if not each[1] or each[1] > now])
        # A script that makes no steps that failslow can see is running all the same.
        hookless = state.job_state == JobState.STARTING and self._job.kind == "script"
        while state.queue and (state.job_state == JobState.RUNNING or hookless):
            nodes = [status for status in self._membership.statuses() if status]
            request = state.queue[0]
            if state.active or state.ending or len(nodes) < self._job.nnodes:
                return
            # Imports are paid for, and the last restart's memory is freed, before any stop.
            unready = any(
                node.handover or node.freeing or not (node.warm or node.cannot_warm)
                for node in nodes
            )
            if request.action in ("restart", "drain") and unready:
                return
            del state.queue[0]
            try:
                self._begin(request, nodes, now)
            except Refusal as refusal:
                self.refuse(request, str(refusal))

    def _begin(self, request: Request, nodes: list[NodeStatus], now: float) -> None:
        state = self._state
        if request.action == "release":
            state.operator_pinned = False
            return self._answer(request, None, False)
        if not state.trainer_info:
            raise Refusal("This script is not known to save and resume, so it is left alone")
        request_checks.check(request, state.plan, state.trainer_info)
        if request.source == "planner" and state.operator_pinned:
            raise Refusal("An operator's plan holds until `failslow release`")
        target = request.applied_to(state.plan)
        if request.action == "rebalance":
            state.active, state.target = request, target
            return state.direct(micro_batches=target.micro_batches)
        if problem := max(node.cannot_warm for node in nodes):
            raise Refusal(f"New workers could not be started. Their imports failed: {problem}")
        if request.action == "restart":
            stop = self._way_to_restart(request, nodes, target)
            how = "in memory" if stop == Stop.HAND_OVER else "on disk"
            reason = f"the {'planner' if request.source == 'planner' else 'operator'} asked, {how}"
        else:
            stop, reason = Stop.SAVE, f"node(s) {list(request.nodes)} were drained"
            if ending := self._way_to_drain(request, nodes, now):
                state.active = request
                return self._lifecycle.end(ending)
        state.active = request.model_copy(update={"reason": request.reason or reason})
        state.target = target
        self._event_log.event(
            "restart_begun", f"Restarting: {reason}", **dataclasses.asdict(target)
        )
        self._lifecycle.restart(stop)

    def _require_shared_folder(self, purpose: str) -> None:
        launch = self._state.order.launch
        if not (launch and launch.shared_checkpoints):
            raise Refusal(f"{purpose} needs a --ckpt-dir that all nodes share")

    def _way_to_restart(self, request: Request, nodes: list[NodeStatus], target: Plan) -> Stop:
        trainer_info = self._state.trainer_info
        assert trainer_info
        on_cpu = self._job.device == "cpu"
        if request.disk:
            purpose = "A restart through the disk"
        elif obstacle := trainer_info.refusals.get("handover") or memory_shortage(
            nodes, trainer_info.topology, self._state.plan, target, on_cpu
        ):
            purpose = f"The state cannot wait in memory ({obstacle}), and the disk"
        else:
            return Stop.HAND_OVER
        if "save" in trainer_info.refusals:
            raise Refusal(f"{purpose} cannot be used: {trainer_info.refusals['save']}")
        self._require_shared_folder(purpose)
        if not request.disk:
            self._event_log.event("using_disk", f"{purpose} is used in its place", "warning")
        return Stop.SAVE

    def _way_to_drain(self, request: Request, nodes: list[NodeStatus], now: float) -> Ending | None:
        """None if spares can take over."""
        if not request.nodes or not all(0 <= node < len(nodes) for node in request.nodes):
            raise Refusal(
                f"There is no node {list(request.nodes)}: ranks go up to {len(nodes) - 1}"
            )
        if self._state.trainer_info and (why := self._state.trainer_info.refusals.get("save")):
            raise Refusal(f"Moving off a node needs a checkpoint: {why}")
        self._require_shared_folder("Moving off a node")
        if request.action == "drain" and len(self._membership.spares(now)) >= len(request.nodes):
            return None
        if not self._job.settings.allow_requeue:
            raise Refusal(
                "No spare that shares the checkpoint folder is waiting. Start a supervisor with "
                "--spare, or the job with --allow-requeue"
            )
        hosts = tuple(nodes[node].host for node in request.nodes)
        reason = f"To be requeued without {', '.join(hosts)}"
        return Ending(code=REQUEUE_EXIT_CODE, reason=reason, excluded_hosts=hosts)

    def _inject(self, request: Request, now: float) -> None:
        job, state, drill = self._job, self._state, request.drill
        if not job.settings.allow_inject:
            raise Refusal("Drills need a job that was started with --allow-inject")
        if job.kind == "script":
            raise Refusal("Drills need a Megatron job")
        if drill is None:
            return self._set_drills([])
        size = job.topology.world_size
        if len(set(drill.slots)) != len(drill.slots) or not set(drill.slots) <= set(range(size)):
            raise Refusal(f"A drill needs different ranks from 0 to {size - 1}")
        is_link = len(drill.slots) == 2 and drill.megabits > 0
        if not (is_link or (len(drill.slots) == 1 and 1 <= drill.factor <= 100)):
            raise Refusal("A drill needs one rank and a factor up to 100, or two ranks and a speed")
        if is_link and (job.device == "cuda" or not job.settings.probe):
            raise Refusal("Only Gloo's links, with --probe 1, can be slowed. Use tc on a real link")
        placed = drill.model_copy(update={"slots": tuple(map(state.plan.slot_of, drill.slots))})
        others = [each for each in state.drills if set(each[0].slots) != set(placed.slots)]
        self._set_drills([*others, (placed, now + request.seconds if request.seconds else None)])

    def _set_drills(self, drills: list[tuple[Drill, float | None]]) -> None:
        self._state.drills = drills
        self._state.direct(drills=tuple(drill for drill, _ in drills))
        words = [
            f"slots {list(drill.slots)} at {drill.megabits:g} Mbit/s"
            if drill.megabits
            else f"slot {drill.slots[0]} slowed by a factor of {drill.factor:g}"
            for drill, _ in drills
        ]
        message = f"Drills: {'; '.join(words) or 'none'}"
        slots = sorted({slot for drill, _ in drills for slot in drill.slots})
        self._event_log.event("drills_changed", message, step=self._state.step, slots=slots)
