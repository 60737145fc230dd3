"""The requests that are open, and the end that has been asked for. Each is answered once."""

from collections.abc import Callable

from failslow.control.context import Context
from failslow.control.state import Ending
from failslow.control.transitions import JobState
from failslow.protocol import events
from failslow.protocol.orders import Stop
from failslow.protocol.requests import Request

Answer = Callable[[Request, str | None, bool], None]
"""Takes a request, why it was refused if so, and whether memory ran out."""


class OpenRequests:
    def __init__(self, context: Context, answer: Answer) -> None:
        self._job, self._state, _, self._event_log = context
        self._open, self._answer = context.state.requests, answer

    def add(self, request: Request, first: bool = False) -> None:
        queue = self._open.queue
        self._open.queue = (request, *queue) if first else (*queue, request)

    def take(self) -> Request:
        request, self._open.queue = self._open.queue[0], self._open.queue[1:]
        return request

    def grant(self, request: Request) -> None:
        self._answer(request, None, False)

    def refuse(self, request: Request, reason: str, out_of_memory: bool = False) -> None:
        self._event_log.write(events.RequestRefused(f"Refused: {reason}", reason=reason))
        self._answer(request, reason, out_of_memory)

    def stop(self, request: Request, now: float) -> None:
        self._open.stops += (request,)
        # A script that can only be signalled may never stop.
        can_be_asked = self._state.trainer_info and self._state.capabilities.can("stop")
        deadline = None if can_be_asked else now + self._job.settings.grace
        self.end(Ending(code=0, reason="Stopped by the operator", deadline=deadline), now)

    def answer_stops(self, refusal: str | None) -> None:
        """Call once the job has ended."""
        stops, self._open.stops = self._open.stops, ()
        for request in stops:
            self._answer(request, refusal, False)

    def refuse_stops(self, reason: str) -> None:
        """If the job goes on."""
        while self._open.stops and not self._open.ending:
            request, self._open.stops = self._open.stops[-1], self._open.stops[:-1]
            self.refuse(request, reason)

    def end(self, ending: Ending, now: float) -> None:
        """Save and exit. A signal's deadline overrides an ending that has none."""
        state, earlier = self._state, self._open.ending
        if earlier and (earlier.signal or not ending.signal):
            return
        self._open.ending = ending
        message = f"{ending.reason}: {self._what_a_stop_does()}"
        self._event_log.write(events.StopRequested(message, reason=ending.reason))
        state.instruct(stop=Stop.SAVE, stop_signal=ending.signal)
        if state.job_state == JobState.RUNNING:
            state.enter(JobState.STOPPING, now)

    def end_with_next_launch(self, ending: Ending) -> None:
        self._open.ending = ending

    def could_not_save(self, problem: str) -> bool:
        """Returns whether the job goes on. After a signal it keeps trying while the grace lasts."""
        ending = self._open.ending
        if not (ending and ending.problem):
            self._event_log.write(events.StopDeclined(problem, step=self._state.progress.step))
        if ending and ending.signal:
            self._open.ending = ending.model_copy(update={"problem": problem})
            return False
        self.take_ending_back()
        return True

    def take_ending_back(self) -> None:
        self._open.ending = None
        self._state.instruct(stop=Stop.NO, stop_signal=0, store=None)

    def _what_a_stop_does(self) -> str:
        if not self._state.capabilities.can("stop"):
            return "signalling the script"
        if not self._state.capabilities.uses_folder:
            return "asking the script to stop"
        if not self._job.saves_in_folder:
            return "stopping with nothing to resume from, as the command has no --save"
        return "saving"
