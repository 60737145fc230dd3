"""The one way in which a plan changes: prepare, agree, transfer, and then commit or abort."""

from collections.abc import Callable
from dataclasses import replace

from failslow.control import transitions
from failslow.control.state import ControllerState, Reconfiguration
from failslow.control.transitions import Progress
from failslow.measure.step import Step
from failslow.protocol import events
from failslow.protocol.capabilities import TrainerInfo
from failslow.protocol.orders import Stop
from failslow.protocol.requests import Request
from failslow.runlog.event_log import EventLog
from failslow.topology.split import Plan

Answer = Callable[[Request, str | None, bool], None]
"""Takes a request, why it was refused if so, and whether memory ran out."""


class Reconfigurer:
    """Moves the state's reconfiguration on, and answers its request at the end."""

    def __init__(self, state: ControllerState, event_log: EventLog, answer: Answer) -> None:
        self._state, self._event_log, self.answer = state, event_log, answer

    def prepare(self, request: Request) -> None:
        self._state.reconfiguration = Reconfiguration(request=request)

    def agree(self, target: Plan | None, reason: str) -> None:
        current = self._advance(Progress.AGREE)
        current.target = target
        if not current.request.reason:
            current.request = current.request.model_copy(update={"reason": reason})

    def transfer(self) -> None:
        """The old workers have ended, and whichever start next take the target."""
        if self._state.reconfiguration:
            self._advance(Progress.TRANSFER)

    def step_finished(self, step: Step, first: bool) -> None:
        """A step under the target proves it. `first` is that of its generation, or of a move."""
        state = self._state
        if state.active and state.target == step.plan:
            shifted = state.active.action == "rebalance" and state.order.stop == Stop.NO
            if first or shifted:
                state.adopt(step.plan)
                self.commit()

    def commit(self) -> None:
        # Where the workers stay, there is nothing to transfer.
        self.transfer()
        request = self._advance(Progress.COMMIT).request
        self._state.reconfiguration = None
        self.answer(request, None, False)

    def abort(self, reason: str, out_of_memory: bool = False) -> None:
        """The plan in force stays. It also refuses operators' stops, if the job goes on."""
        state = self._state
        if state.moving:
            state.direct(micro_batches=state.plan.micro_batches, move=None)
        if state.reconfiguration:
            request = self._advance(Progress.ABORT).request
            state.reconfiguration = None
            self.refuse(request, reason, out_of_memory)
        self.refuse_stops(reason)

    def drop_ignored_shift(self, info: TrainerInfo) -> None:
        """A saved shift may date from other arguments, or be ruled out by the first step."""
        state, own = self._state, info.plan.micro_batches
        wanted = state.order.directives.micro_batches
        if wanted and own and (why := info.shift_problem(wanted)):
            state.plan = replace(state.plan, micro_batches=own)
            state.direct(micro_batches=own)
            if state.active and state.active.action == "rebalance":
                self.abort(f"This job cannot take a rebalance: {why}")
            elif state.reconfiguration and state.target:
                state.reconfiguration.target = replace(state.target, micro_batches=own)

    def rule_out_shifts(self, info: TrainerInfo) -> None:
        """The workers have made a step, and have run even shares throughout."""
        state = self._state
        state.trainer_info = info
        state.plan = replace(state.plan, micro_batches=info.plan.micro_batches)
        self.drop_ignored_shift(info)

    def refuse_stops(self, reason: str) -> None:
        state = self._state
        while state.stops and not state.ending:
            self.refuse(state.stops.pop(), reason)

    def postpone(self) -> None:
        """The next workers cannot take the target. Nodes that have been replaced stay so."""
        state = self._state
        if state.active and state.active.nodes:
            self.commit()
        elif state.active:
            state.queue.insert(0, self._advance(Progress.PREPARE).request)
            state.reconfiguration = None

    def refuse(self, request: Request, reason: str, out_of_memory: bool = False) -> None:
        self._event_log.write(events.RequestRefused(f"Refused: {reason}", reason=reason))
        self.answer(request, reason, out_of_memory)

    def _advance(self, progress: Progress) -> Reconfiguration:
        current = self._state.reconfiguration
        assert current
        current.progress = transitions.checked(
            transitions.RECONFIGURATION, current.progress, progress
        )
        return current
