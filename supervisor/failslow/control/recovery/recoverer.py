"""Between two generations: find out how the last one ended, and set up what follows from that."""

from typing import Protocol

from failslow.config.job import Job
from failslow.control.announcements import Announcer
from failslow.control.changes.reconfiguration import Reconfigurer
from failslow.control.nodes import outcome
from failslow.control.nodes.membership import NodeMembership
from failslow.control.recovery import decisions
from failslow.control.recovery.checkpoint_folder import CheckpointFolder
from failslow.control.recovery.decisions import FollowUp
from failslow.control.state import ControllerState, Divergence, Ending
from failslow.protocol import events
from failslow.protocol.orders import Resume
from failslow.protocol.reports import Failure, Stopped, Workers
from failslow.runlog.event_log import EventLog
from failslow.topology.split import Plan


class RecoveryListener(Protocol):
    def ran_out_of_memory(self, plan: Plan, fallback: Plan) -> None:
        """A plan that had been in force was given up."""

    def node_replaced(self, node: int) -> None:
        """Its slots are now other hardware."""


class Recoverer:
    def __init__(
        self,
        job: Job,
        state: ControllerState,
        membership: NodeMembership,
        event_log: EventLog,
        listener: RecoveryListener,
        folder: CheckpointFolder,
        reconfigurer: Reconfigurer,
        announcer: Announcer,
    ) -> None:
        self._job, self._state, self._membership = job, state, membership
        self._event_log, self._listener, self._announcer = event_log, listener, announcer
        self._folder, self._reconfigurer = folder, reconfigurer

    def decide(
        self, workers: list[Workers | None], absent: list[int]
    ) -> tuple[FollowUp, Failure | None]:
        """Call once the generation's workers are gone."""
        state, name_failure = self._state, self._announcer.name_failure
        stopped = outcome.orderly_stop(workers, state)
        died_moving = state.moving and stopped and not any(w and w.stopped for w in workers)
        if stopped and died_moving and stopped.state == "memory":
            self._note_stop(stopped)
        else:
            died_moving = False
        if found := outcome.divergence(workers, state.topology):
            return self._after_divergence(found), None
        if died_moving and not (absent or state.ending):
            return decisions.after_failed_move(*name_failure(workers, absent)), None
        if stopped:
            if any(each and each.failures for each in workers):
                name_failure(workers, absent)
            self._note_stop(stopped)
            return decisions.after_stop(self._job, state, stopped), None
        story, failure = name_failure(outcome.blame_early_exit(workers), absent)
        loaded = all(each and each.trainer_info for each in workers) and not absent
        return decisions.after_failure(self._job, state, story, failure, loaded), failure

    def save_before_exit(self, code: int, reason: str) -> None:
        """Workers are started once more, only to save."""
        state = self._state
        self._reconfigurer.abort(reason)
        state.reason, state.tried_final_save = "the state in memory has yet to be saved", True
        state.ending = Ending(code=code, reason=f"{reason}. It ended")

    def prepare_restart(self, decided: FollowUp, failure: Failure | None, now: float) -> None:
        state, launch = self._state, self._state.order.launch
        assert launch
        state.reason, state.not_before = decided.reason, now + decided.back_off_seconds
        if decided.counts_as_failure:
            state.failures_in_a_row += 1
            state.first_failure = state.first_failure or decided.reason
        if decided.refusal:
            self._reconfigurer.abort(decided.refusal, decided.out_of_memory)
        if decided.reverts_plan:
            given_up, state.plan = state.plan, state.fallbacks.pop()
            self._listener.ran_out_of_memory(given_up, state.plan)
        if decided.replays_from is not None:
            state.replay_from, state.resume = decided.replays_from, Resume()
            state.replayed.append(decided.replays_from)
        if decided.checkpoint_damaged and failure:
            state.damaged = (launch.resume.step, failure.summary)
        if decided.checkpoint_unreadable and failure:
            self._folder.cannot_read(failure.summary, now)
        if decided.swaps_drained_nodes:
            self._swap_drained_nodes(now)

    def announce_spare(self, node: int, host: str) -> None:
        message = f"The spare on {host} takes the place of node {node}"
        self._event_log.write(events.NodeReplaced(message, node=node, host=host))
        self._listener.node_replaced(node)

    def _note_stop(self, stopped: Stopped) -> None:
        state, launch = self._state, self._state.order.launch
        assert launch
        state.step = stopped.step or state.step
        if stopped.state == "memory" or (stopped.state == "disk" and not launch.shared_checkpoints):
            state.resume = Resume(source="memory", step=state.step, generation=state.generation)
        elif stopped.state == "disk":
            state.resume, state.saved_step = Resume(), state.step
        if stopped.state == "disk" and not launch.shared_checkpoints:
            state.saved_in_parts = state.step

    def _after_divergence(self, found: Divergence) -> FollowUp:
        state, good = self._state, self._state.secured_step
        # An earlier one still stands if the job has not got past it.
        found.rolled_back = bool(state.divergence)
        decided = decisions.after_divergence(self._job, state, found)
        state.divergence = found.model_copy(update={"rolled_back": True})
        state.rollbacks = [good] * (state.rollbacks.count(good) + 1)
        kind = events.LossDiverged if decided.diverged else events.LossNotFinite
        message = decided.reason if decided.diverged else f"At step {found.step}, {found.reason}"
        event = kind(message, step=found.step, ranks=found.ranks, reason=found.reason)
        # Each node prints the reason for the end itself.
        self._event_log.write(event, "quiet" if decided.diverged else None)
        return decided

    def _swap_drained_nodes(self, now: float) -> None:
        assert self._state.active
        for node in self._state.active.nodes:
            farewell = (0, f"Node {node} has been drained; a spare has taken its place")
            if host := self._membership.swap_in_spare(node, now, farewell):
                self.announce_spare(node, host)
            else:
                return self._reconfigurer.abort("The spare has gone")
