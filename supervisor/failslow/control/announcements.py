"""Put a generation's start, and the failure that ends it, into words."""

from collections.abc import Sequence

from failslow.config.job import Job
from failslow.control.nodes.membership import NodeMembership
from failslow.control.state import ControllerState
from failslow.measure.step import Step
from failslow.protocol import events
from failslow.protocol.reports import Failure, NodeStatus, Workers
from failslow.runlog.event_log import EventLog
from failslow.topology.placement import with_locations
from failslow.topology.split import Plan

_WAITING_NOTICE_SECONDS = 15
_SOURCES = {
    "live": ", in the same workers",
    "snapshot": ", from a snapshot",
    "disk": ", from a checkpoint",
}


class Announcer:
    def __init__(
        self, job: Job, state: ControllerState, membership: NodeMembership, event_log: EventLog
    ) -> None:
        self._job, self._state = job, state
        self._membership, self._event_log = membership, event_log
        self._warned_of_folder = False
        self._waiting_notices = 0

    def waiting_for(self, absent: list[int], seconds: float) -> None:
        if absent and seconds > _WAITING_NOTICE_SECONDS * 2**self._waiting_notices:
            self._waiting_notices += 1
            message = f"Waiting for node rank(s) {absent}"
            self._event_log.write(events.NodesMissing(message, nodes=absent))

    def launching(self, nodes: Sequence[NodeStatus], shared: bool) -> None:
        state, self._waiting_notices = self._state, 0
        self._event_log.amend({"hosts": [node.host for node in nodes]})
        if not shared and not self._warned_of_folder and state.capabilities.uses_folder:
            self._warned_of_folder = True
            apart = [index for index, node in enumerate(nodes) if not node.shares_checkpoints]
            message = (
                f"Node(s) {apart} do not share {self._job.ckpt_dir} with node 0, so the job "
                "can recover only from snapshots. Give --ckpt-dir a folder that all nodes share"
            )
            self._event_log.write(events.CheckpointsNotShared(message, nodes=apart))
        if (
            state.resume.source == "nothing"
            and state.furthest_step
            and state.capabilities.uses_folder
        ):
            message = f"No checkpoint exists, so {state.furthest_step} steps must be made again"
            self._event_log.write(events.RestartingFromScratch(message))

    def generation(self, is_set_up: bool) -> None:
        """Announce it once, as soon as its layers and its first step are known."""
        state, launch, capabilities = (
            self._state,
            self._state.order.launch,
            self._state.capabilities,
        )
        will_tell = (capabilities.hooked or state.trainer_info) and not capabilities.known_ahead
        if not launch or state.announced or (will_tell and not (is_set_up or state.stepped)):
            return
        state.announced, plan = True, state.target or state.plan
        step = state.trainer_info.step if is_set_up and state.trainer_info else launch.resume.step
        # A script that does not say where it resumes may well do so, by its own means.
        known = capabilities.resumes or step or not state.made_before
        lost = max(0, state.made_before - step) if known else None
        self._announce(state.generation, step, plan, state.reason, launch.resume.source, lost)

    def live_move(self, first: Step) -> None:
        reason = self._state.active.reason if self._state.active else "a live move"
        self._announce(first.generation, first.step - 1, first.plan, reason, "live", 0)

    def _announce(
        self,
        generation: int,
        step: int,
        plan: Plan,
        reason: str,
        source: str,
        lost_steps: int | None,
    ) -> None:
        split = f" with layers {list(plan.layers)}" if plan.layers else ""
        how = _SOURCES.get(source, "") + f", which loses {lost_steps} step(s)" * bool(lost_steps)
        started = events.GenerationStarted(
            f"Generation {generation} starts after step {step}{split}{how}: {reason}",
            generation=generation,
            step=step,
            reason=reason,
            source=source,
            lost_steps=lost_steps,
            hosts=[status.host if status else "" for status in self._membership.statuses()],
            plan=plan,
        )
        self._event_log.write(started)

    def name_failure(
        self, workers: Sequence[Workers | None], absent: list[int]
    ) -> tuple[str, Failure | None]:
        """The first failure, and not its echoes, in a sentence."""
        state, job = self._state, self._job
        failures = [failure for each in workers if each for failure in each.failures]
        first = min(failures, key=lambda f: (f.cause == "echo", f.time), default=None)
        if absent:
            assert state.order.launch
            slots = (n * job.nproc_per_node + i for n in absent for i in range(job.nproc_per_node))
            ranks = sorted(map(state.order.launch.plan.rank_in, slots))
            hosts = [status.host for node in absent if (status := self._membership.status(node))]
            story = f"Node(s) {absent} ({', '.join(hosts)}) went silent"
            self._event_log.write(
                events.WorkerFailed(story, ranks=ranks, nodes=absent, reason=story)
            )
            return story, None
        if state.suspicion or not first:
            return state.suspicion or "Some workers stopped while others went on", None
        who = "The workers' launch" if first.rank is None else f"Rank {first.rank}"
        story = f"{who} failed: {first.summary} (see {first.log})"
        ranks = [] if first.rank is None else [first.rank]
        story = with_locations(story, self._membership.locate(ranks, state.running_plan))
        self._event_log.write(
            events.WorkerFailed(
                story,
                ranks=ranks,
                reason=first.summary,
                log=first.log,
                lines=first.lines,
            )
        )
        return story, first


def what_a_stop_does(job: Job, state: ControllerState) -> str:
    if not state.capabilities.can("stop"):
        return "signalling the script"
    if not state.capabilities.uses_folder:
        return "asking the script to stop"
    if not job.saves_in_folder:
        return "stopping with nothing to resume from, as the command has no --save"
    return "saving"
