"""Take requests in, and begin them one at a time."""

from failslow.control.changes import preparation
from failslow.control.changes.drills import DrillSchedule
from failslow.control.changes.reconfiguration import Reconfigurer
from failslow.control.changes.requests import OpenRequests
from failslow.control.context import Context
from failslow.control.transitions import JobState
from failslow.errors import Refusal
from failslow.protocol import events
from failslow.protocol.actions import NODE_MOVES, RESTARTS
from failslow.protocol.orders import Move, Stop
from failslow.protocol.reports import NodeStatus
from failslow.protocol.requests import Request
from failslow.topology.split import Plan

_LONGEST_QUEUE = 64
_QUEUED = ("rebalance", "release", *RESTARTS, *NODE_MOVES)


class Dispatcher:
    def __init__(
        self,
        context: Context,
        requests: OpenRequests,
        reconfigurer: Reconfigurer,
        drills: DrillSchedule,
    ) -> None:
        self._job, self._state, self._membership, self._event_log = context
        self._requests, self._reconfigurer, self._drills = requests, reconfigurer, drills

    def submit(self, request: Request, now: float) -> None:
        state = self._state
        try:
            if state.job_state in (JobState.FINISHING, JobState.ENDED):
                raise Refusal("Training is over")
            if request.action == "stop":
                self._requests.stop(request, now)
            elif request.action == "inject":
                self._drills.inject(request, now)
                self._requests.grant(request)
            elif request.action not in _QUEUED:
                raise Refusal(f"A {request.action} cannot be asked for by itself")
            elif len(state.requests.queue) >= _LONGEST_QUEUE:
                raise Refusal(f"{_LONGEST_QUEUE} requests are already waiting. Try again later")
            else:
                if state.trainer_info:
                    preparation.check(request, state.plans.current, state.trainer_info)
                self._requests.add(request)
        except Refusal as refusal:
            self._requests.refuse(request, str(refusal))

    def tick(self, now: float) -> None:
        state = self._state
        self._drills.expire(now)
        while state.requests.queue and (state.job_state == JobState.RUNNING or state.runs_unseen):
            nodes = self._membership.heard()
            if state.plans.request or state.requests.ending or len(nodes) < state.nnodes:
                return
            if self._needs_new_workers(state.requests.queue[0]) and not all(map(_is_ready, nodes)):
                return
            request = self._requests.take()
            if request.action == "release":
                self._requests.grant(request)
            else:
                self._begin(request, nodes, now)

    def close(self) -> None:
        """The job has ended: answer whoever still waits."""
        state, reason = self._state, self._state.order.exit_reason
        self._requests.answer_stops(reason if state.order.exit_code == 1 else None)
        if state.plans.request and state.order.exit_code == preparation.REQUEUE_EXIT_CODE:
            self._reconfigurer.commit()
        self._reconfigurer.abort(f"The job ended first: {reason}")
        while state.requests.queue:
            self._requests.refuse(self._requests.take(), f"The job ended first: {reason}")

    def _needs_new_workers(self, request: Request) -> bool:
        live = preparation.moves_live(self._job, self._state, request)
        return request.action in (*RESTARTS, "replace") and not live

    def _begin(self, request: Request, nodes: list[NodeStatus], now: float) -> None:
        spares = len(self._membership.spares(now))
        try:
            prepared = preparation.prepare(self._job, self._state, request, nodes, spares)
        except Refusal as refusal:
            return self._requests.refuse(request, str(refusal))
        self._reconfigurer.agree(request, prepared.target, prepared.reason)
        if prepared.ending:
            self._requests.end(prepared.ending, now)
        elif prepared.target:
            self._order(prepared, prepared.target, now)

    def _order(self, prepared: preparation.Preparation, target: Plan, now: float) -> None:
        state, reason = self._state, prepared.reason
        if prepared.live:
            self._event_log.write(events.RestartBegun(f"Moving layers: {reason}", plan=target))
            generation = state.announced_generation + 1
            move = Move(id=state.order.serial, generation=generation, layers=target.layers)
            state.direct(micro_batches=target.micro_batches, move=move)
        elif prepared.stop == Stop.NO:
            state.direct(micro_batches=target.micro_batches)
        else:
            if prepared.detour:
                self._event_log.write(events.UsingDisk(prepared.detour))
            self._event_log.write(events.RestartBegun(f"Restarting: {reason}", plan=target))
            state.instruct(stop=max(prepared.stop, state.order.stop))
            state.enter(JobState.STOPPING, now)


def _is_ready(node: NodeStatus) -> bool:
    """Imports are paid for before any stop."""
    return bool(node.warm or node.cannot_warm)
