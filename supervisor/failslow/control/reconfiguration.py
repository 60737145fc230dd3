"""Take requests one at a time, check them while the workers still train, and carry them out."""

import dataclasses
from collections.abc import Callable, Sequence

from failslow.config.job import Job
from failslow.control import requests
from failslow.control.lifecycle import Lifecycle
from failslow.control.membership import Roster
from failslow.control.requests import Request
from failslow.control.state import Ending, Record, Stage
from failslow.errors import Refusal
from failslow.protocol.orders import Drill, NodeStatus, Stop
from failslow.runlog.event_log import Journal
from failslow.topology.layout import Layout, Plan

REQUEUE_EXIT_CODE = 75
_LONGEST_QUEUE = 64
# Beside the state itself: its index, and the buffers of a transfer.
_STATE_MARGIN = 1.1
_SPARE_BYTES = 1 << 20


def memory_shortage(
    nodes: Sequence[NodeStatus], layout: Layout, old: Plan, new: Plan, on_cpu: bool
) -> str | None:
    """Why the state could not wait in memory during a restart from `old` to `new`."""
    per_node = layout.world_size // len(nodes)
    for index, node in enumerate(nodes):
        state = needed = int(node.workers.state_bytes * _STATE_MARGIN) + _SPARE_BYTES
        if on_cpu and old.layers:
            # The new workers' own layers come out of the same memory.
            slots = range(index * per_node, (index + 1) * per_node)
            before, after = (
                sum(plan.layers[layout.stage_of(plan.rank_in(slot))] for slot in slots)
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
        record: Record,
        roster: Roster,
        lifecycle: Lifecycle,
        journal: Journal,
        answer: Callable[[Request, str | None, bool], None],
    ) -> None:
        """`answer` takes the request, why it was refused if so, and whether memory ran out."""
        self._job, self._record, self._roster = job, record, roster
        self._lifecycle, self._journal, self._answer = lifecycle, journal, answer

    def submit(self, request: Request, now: float) -> None:
        record = self._record
        try:
            if record.stage in (Stage.FINISHING, Stage.ENDED):
                raise Refusal("Training is over")
            if request.action == "stop":
                record.stops.append(request)
                # A script that can only be signalled may never stop.
                can_be_asked = "stop" not in record.facts.refusals if record.facts else False
                deadline = None if can_be_asked else now + self._job.settings.grace
                reason = "Stopped by the operator"
                self._lifecycle.end(Ending(code=0, reason=reason, deadline=deadline))
            elif request.action == "inject":
                self._inject(request, now)
                self._answer(request, None, False)
            elif len(record.queue) >= _LONGEST_QUEUE:
                raise Refusal(f"{_LONGEST_QUEUE} requests are already waiting. Try again later")
            else:
                if record.facts:
                    requests.check(request, record.plan, record.facts)
                record.queue.append(request)
        except Refusal as refusal:
            self.refuse(request, str(refusal))

    def refuse(self, request: Request, reason: str, out_of_memory: bool = False) -> None:
        self._journal.event("request_refused", f"Refused: {reason}", "warning", reason=reason)
        self._answer(request, reason, out_of_memory)

    def settle(self, refusal: str | None, out_of_memory: bool = False) -> None:
        """The active request is over. A refusal also answers the stops, if the job goes on."""
        request, self._record.active = self._record.active, None
        if request and refusal:
            self.refuse(request, refusal, out_of_memory)
        elif request:
            self._answer(request, None, False)
        while refusal and self._record.stops and not self._record.ending:
            self.refuse(self._record.stops.pop(), refusal)

    def close(self) -> None:
        """The job has ended: answer whoever still waits."""
        record = self._record
        ended_well = record.order.exit_code != 1
        for request in record.stops:
            self._answer(request, None if ended_well else record.order.exit_reason, False)
        if record.active and record.order.exit_code == REQUEUE_EXIT_CODE:
            self.settle(None)
        waiting = [*filter(None, [record.active]), *record.queue]
        record.stops, record.queue, record.active = [], [], None
        for request in waiting:
            self.refuse(request, f"The job ended first: {record.order.exit_reason}")

    def end_drills_on(self, node: int) -> None:
        drills, size = self._record.drills, self._job.nproc_per_node
        kept = [each for each in drills if all(slot // size != node for slot in each[0].slots)]
        if kept != drills:
            self._set_drills(kept)

    def tick(self, now: float) -> None:
        record = self._record
        if any(until and until <= now for _, until in record.drills):
            self._set_drills([each for each in record.drills if not each[1] or each[1] > now])
        # A script that makes no steps that failslow can see is running all the same.
        hookless = record.stage == Stage.STARTING and self._job.kind == "script"
        while record.queue and (record.stage == Stage.RUNNING or hookless):
            nodes = [status for status in self._roster.statuses() if status]
            request = record.queue[0]
            if record.active or record.ending or len(nodes) < self._job.nnodes:
                return
            # Imports are paid for, and the last restart's memory is freed, before any stop.
            unready = any(
                node.handover or node.freeing or not (node.warm or node.cannot_warm)
                for node in nodes
            )
            if request.action in ("restart", "drain") and unready:
                return
            del record.queue[0]
            try:
                self._begin(request, nodes, now)
            except Refusal as refusal:
                self.refuse(request, str(refusal))

    def _begin(self, request: Request, nodes: list[NodeStatus], now: float) -> None:
        record = self._record
        if request.action == "release":
            record.held = False
            return self._answer(request, None, False)
        if not record.facts:
            raise Refusal("This script is not known to save and resume, so it is left alone")
        requests.check(request, record.plan, record.facts)
        if request.source == "planner" and record.held:
            raise Refusal("An operator's plan holds until `failslow release`")
        target = request.applied_to(record.plan)
        if request.action == "rebalance":
            record.active, record.target = request, target
            return record.direct(micro_batches=target.micro_batches)
        if problem := max(node.cannot_warm for node in nodes):
            raise Refusal(f"New workers could not be started. Their imports failed: {problem}")
        if request.action == "restart":
            stop = self._way_to_restart(request, nodes, target)
            how = "in memory" if stop == Stop.HAND_OVER else "on disk"
            reason = f"the {'planner' if request.source == 'planner' else 'operator'} asked, {how}"
        else:
            stop, reason = Stop.SAVE, f"node(s) {list(request.nodes)} were drained"
            if ending := self._way_to_drain(request, nodes, now):
                record.active = request
                return self._lifecycle.end(ending)
        record.active = request.model_copy(update={"reason": request.reason or reason})
        record.target = target
        self._journal.event("restart_begun", f"Restarting: {reason}", **dataclasses.asdict(target))
        self._lifecycle.restart(stop)

    def _require_shared_folder(self, purpose: str) -> None:
        launch = self._record.order.launch
        if not (launch and launch.shared_checkpoints):
            raise Refusal(f"{purpose} needs a --ckpt-dir that all nodes share")

    def _way_to_restart(self, request: Request, nodes: list[NodeStatus], target: Plan) -> Stop:
        facts = self._record.facts
        assert facts
        on_cpu = self._job.device == "cpu"
        if request.disk:
            purpose = "A restart through the disk"
        elif obstacle := facts.refusals.get("handover") or memory_shortage(
            nodes, facts.layout, self._record.plan, target, on_cpu
        ):
            purpose = f"The state cannot wait in memory ({obstacle}), and the disk"
        else:
            return Stop.HAND_OVER
        if "save" in facts.refusals:
            raise Refusal(f"{purpose} cannot be used: {facts.refusals['save']}")
        self._require_shared_folder(purpose)
        if not request.disk:
            self._journal.event("using_disk", f"{purpose} is used in its place", "warning")
        return Stop.SAVE

    def _way_to_drain(self, request: Request, nodes: list[NodeStatus], now: float) -> Ending | None:
        """None if spares can take over."""
        if not request.nodes or not all(0 <= node < len(nodes) for node in request.nodes):
            raise Refusal(
                f"There is no node {list(request.nodes)}: ranks go up to {len(nodes) - 1}"
            )
        if self._record.facts and (why := self._record.facts.refusals.get("save")):
            raise Refusal(f"Moving off a node needs a checkpoint: {why}")
        self._require_shared_folder("Moving off a node")
        if request.action == "drain" and len(self._roster.spares(now)) >= len(request.nodes):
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
        job, record, drill = self._job, self._record, request.drill
        if not job.settings.allow_inject:
            raise Refusal("Drills need a job that was started with --allow-inject")
        if job.kind == "script":
            raise Refusal("Drills need a Megatron job")
        if drill is None:
            return self._set_drills([])
        size = job.layout.world_size
        if len(set(drill.slots)) != len(drill.slots) or not set(drill.slots) <= set(range(size)):
            raise Refusal(f"A drill needs different ranks from 0 to {size - 1}")
        is_link = len(drill.slots) == 2 and drill.megabits > 0
        if not (is_link or (len(drill.slots) == 1 and 1 <= drill.factor <= 100)):
            raise Refusal("A drill needs one rank and a factor up to 100, or two ranks and a speed")
        if is_link and (job.device == "cuda" or not job.settings.probe):
            raise Refusal("Only Gloo's links, with --probe 1, can be slowed. Use tc on a real link")
        placed = drill.model_copy(update={"slots": tuple(map(record.plan.slot_of, drill.slots))})
        others = [each for each in record.drills if set(each[0].slots) != set(placed.slots)]
        self._set_drills([*others, (placed, now + request.seconds if request.seconds else None)])

    def _set_drills(self, drills: list[tuple[Drill, float | None]]) -> None:
        self._record.drills = drills
        self._record.direct(drills=tuple(drill for drill, _ in drills))
        words = [
            f"slots {list(drill.slots)} at {drill.megabits:g} Mbit/s"
            if drill.megabits
            else f"slot {drill.slots[0]} slowed by a factor of {drill.factor:g}"
            for drill, _ in drills
        ]
        message = f"Drills: {'; '.join(words) or 'none'}"
        slots = sorted({slot for drill, _ in drills for slot in drill.slots})
        self._journal.event("drills_changed", message, step=self._record.step, slots=slots)
