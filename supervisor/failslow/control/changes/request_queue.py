"""Take requests one at a time, and see that each is answered once."""

from failslow.config.job import Job
from failslow.control.changes import preparation
from failslow.control.changes.drills import DrillSchedule
from failslow.control.changes.reconfiguration import Reconfigurer
from failslow.control.lifecycle import Lifecycle
from failslow.control.nodes.membership import NodeMembership
from failslow.control.state import ControllerState, Ending
from failslow.control.transitions import JobState
from failslow.errors import Refusal
from failslow.protocol import events
from failslow.protocol.actions import NODE_MOVES, RESTARTS
from failslow.protocol.orders import Move, Stop
from failslow.protocol.reports import NodeStatus
from failslow.protocol.requests import Request
from failslow.runlog.event_log import EventLog
from failslow.topology.split import Plan

_LONGEST_QUEUE = 64
_QUEUED = ("rebalance", "release", *RESTARTS, *NODE_MOVES)


class RequestQueue:
    def __init__(
        self,
        job: Job,
        state: ControllerState,
        membership: NodeMembership,
        lifecycle: Lifecycle,
        reconfigurer: Reconfigurer,
        event_log: EventLog,
    ) -> None:
        self._job, self._state, self._membership = job, state, membership
        self._lifecycle, self._reconfigurer, self._event_log = lifecycle, reconfigurer, event_log
        self.drills = DrillSchedule(job, state, event_log)

    def submit(self, request: Request, now: float) -> None:
        state = self._state
        try:
            if state.job_state in (JobState.FINISHING, JobState.ENDED):
                raise Refusal("Training is over")
            if request.action == "stop":
                self._stop(request, now)
            elif request.action == "inject":
                self.drills.inject(request, now)
                self._reconfigurer.answer(request, None, False)
            elif request.action not in _QUEUED:
                raise Refusal(f"A {request.action} cannot be asked for by itself")
            elif len(state.queue) >= _LONGEST_QUEUE:
                raise Refusal(f"{_LONGEST_QUEUE} requests are already waiting. Try again later")
            else:
                if state.trainer_info:
                    preparation.check(request, state.plan, state.trainer_info)
                state.queue.append(request)
        except Refusal as refusal:
            self._reconfigurer.refuse(request, str(refusal))

    def tick(self, now: float) -> None:
        state = self._state
        self.drills.expire(now)
        # A script that makes no steps that failslow can see is running all the same.
        hookless = state.job_state == JobState.STARTING and not state.capabilities.hooked
        while state.queue and (state.job_state == JobState.RUNNING or hookless):
            nodes = [status for status in self._membership.statuses() if status]
            if state.active or state.ending or len(nodes) < self._job.nnodes:
                return
            if self._needs_new_workers(state.queue[0]) and not all(map(_is_ready, nodes)):
                return
            request = state.queue.pop(0)
            if request.action == "release":
                state.operator_pinned = False
                self._reconfigurer.answer(request, None, False)
            else:
                self._begin(request, nodes, now)

    def close(self) -> None:
        """The job has ended: answer whoever still waits."""
        state, reconfigurer = self._state, self._reconfigurer
        code, reason = state.order.exit_code, state.order.exit_reason
        stops, waiting, state.stops, state.queue = state.stops, state.queue, [], []
        for request in stops:
            reconfigurer.answer(request, reason if code == 1 else None, False)
        if state.active and code == preparation.REQUEUE_EXIT_CODE:
            reconfigurer.commit()
        reconfigurer.abort(f"The job ended first: {reason}")
        for request in waiting:
            reconfigurer.refuse(request, f"The job ended first: {reason}")

    def _needs_new_workers(self, request: Request) -> bool:
        live = preparation.moves_live(self._job, self._state, request)
        return request.action in (*RESTARTS, "replace") and not live

    def _stop(self, request: Request, now: float) -> None:
        state = self._state
        state.stops.append(request)
        # A script that can only be signalled may never stop.
        can_be_asked = state.trainer_info and state.capabilities.can("stop")
        deadline = None if can_be_asked else now + self._job.settings.grace
        self._lifecycle.end(Ending(code=0, reason="Stopped by the operator", deadline=deadline))

    def _begin(self, request: Request, nodes: list[NodeStatus], now: float) -> None:
        self._reconfigurer.prepare(request)
        spares = len(self._membership.spares(now))
        try:
            prepared = preparation.prepare(self._job, self._state, request, nodes, spares)
        except Refusal as refusal:
            return self._reconfigurer.abort(str(refusal))
        self._reconfigurer.agree(prepared.target, prepared.reason)
        if prepared.ending:
            self._lifecycle.end(prepared.ending)
        elif prepared.target and prepared.live:
            self._move(prepared.target, prepared.reason)
        elif prepared.target and prepared.stop == Stop.NO:
            self._state.direct(micro_batches=prepared.target.micro_batches)
        elif prepared.target:
            if prepared.detour:
                self._event_log.write(events.UsingDisk(prepared.detour))
            message = f"Restarting: {prepared.reason}"
            self._event_log.write(events.RestartBegun(message, plan=prepared.target))
            self._lifecycle.restart(prepared.stop)

    def _move(self, target: Plan, reason: str) -> None:
        state = self._state
        self._event_log.write(events.RestartBegun(f"Moving layers: {reason}", plan=target))
        generation = state.announced_generation + 1
        move = Move(id=state.order.serial, generation=generation, layers=target.layers)
        state.direct(micro_batches=target.micro_batches, move=move)


def _is_ready(node: NodeStatus) -> bool:
    """Imports are paid for before any stop."""
    return bool(node.warm or node.cannot_warm)
