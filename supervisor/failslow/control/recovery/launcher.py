"""Choose a generation's state and plan, and order its start."""

from dataclasses import replace

from failslow.config.job import Job
from failslow.control.changes.reconfiguration import Reconfigurer
from failslow.control.recovery import resume as resuming
from failslow.control.recovery.checkpoint_folder import CheckpointFolder, StartingPoint
from failslow.control.state import ControllerState
from failslow.protocol.orders import Launch, Resume, Stop
from failslow.protocol.reports import NodeStatus
from failslow.protocol.requests import Request
from failslow.topology.split import Plan


class CannotLaunch(Exception):
    """The message says why, and what to do."""


class Launcher:
    def __init__(
        self,
        job: Job,
        state: ControllerState,
        folder: CheckpointFolder,
        reconfigurer: Reconfigurer,
    ) -> None:
        self._job, self._state, self._folder = job, state, folder
        self._reconfigurer = reconfigurer

    def launch(self, nodes: list[NodeStatus], shared: bool, now: float) -> bool:
        """False while it has to wait for the disk or for a port."""
        state, job = self._state, self._job
        if not (point := self._starting_point(nodes, now)):
            return False
        if point.resume.snapshot and state.snapshot and not state.generation:
            self._adopt_split(state.snapshot.layers)
        plan = self._plan_for(point)
        first_node = plan.slot_of(0) // job.nproc_per_node
        if not nodes[first_node].free_port:
            if now - state.entered_at > job.settings.join_timeout:
                raise CannotLaunch(
                    f"No port of --master-port is free on node {first_node}. Widen it"
                )
            return False
        resume = state.resume = point.resume
        state.first_generation = state.first_generation or point.generation
        if not resume.snapshot:
            state.saved_step, state.durable_at = point.saved_step, now
        elif point.saved_step or not state.generation:
            state.saved_step = point.saved_step
        launch = Launch(
            generation=point.generation,
            topology=state.topology,
            plan=plan,
            resume=resume,
            rendezvous_addr=_address_of(nodes, first_node),
            rendezvous_port=nodes[first_node].free_port,
            shared_checkpoints=shared,
            copied=state.copied_snapshot if resume.snapshot else None,
            run=state.order.run.id,
            saved_step=state.saved_step,
            inherited=resume.generation < state.first_generation,
            peers=tuple(
                (_address_of(nodes, i), each.snapshot_port) for i, each in enumerate(nodes)
            ),
        )
        test = state.order.directives.test if not state.generation else None
        state.direct(micro_batches=plan.micro_batches, move=None, test=test)
        state.instruct(
            intent="run",
            launch=launch,
            stop=Stop.SAVE if state.ending else Stop.NO,
            device_timing=job.settings.device_timing and resume.step < state.timed_until,
        )
        state.made_before = state.step
        state.step, state.suspicion, state.clear_at = resume.step, "", None
        state.stepped = state.announced = False
        state.replay_from, state.inheritance.new_run = None, False
        return True

    def _starting_point(self, nodes: list[NodeStatus], now: float) -> StartingPoint | None:
        state, patience = self._state, self._job.settings.join_timeout
        used = (
            number
            for node in nodes
            for number in (
                node.workers.generation,
                node.workers.moved,
                *(held.snapshot.generation for held in node.snapshots),
            )
        )
        generation, snapshot = max(state.announced_generation, *used) + 1, self._snapshot()
        # Workers that were cut off may have saved a step that the controller never heard of.
        # A snapshot does not wait for a folder that is in trouble, though.
        outdated = snapshot and state.outdates(state.saved_step, snapshot.step)
        outdated = outdated and not state.storage_problem
        # A supervisor's first generation has to learn from the folder which numbers are free.
        if snapshot and state.generation and not outdated:
            return StartingPoint(generation, snapshot)
        if state.unreadable_since and now - state.unreadable_since > patience:
            raise CannotLaunch(
                f"The checkpoint folder could not be used for {patience:g} s: "
                f"{state.storage_problem}. Nothing in it was changed. Mend it, and run the same "
                "command again"
            )
        try:
            return self._folder.starting_point(generation, snapshot, now)
        except resuming.NothingToResume as error:
            raise CannotLaunch(str(error)) from error

    def _snapshot(self) -> Resume | None:
        state = self._state
        if not state.snapshot:
            return None
        if state.snapshot.snapshot == state.resume.snapshot:
            return state.resume
        generation, step = state.snapshot.snapshot
        return Resume(source="snapshot", step=step, generation=generation)

    def _adopt_split(self, layers: tuple[int, ...]) -> None:
        """A new node 0 may have no other word of where the layers were."""
        state, known = self._state, self._state.plan.layers
        # The folder's word comes first, as the snapshot may be from before the last move.
        from_folder = state.operator_pinned or known != state.expected.plan.layers
        fits = (len(known), sum(known)) == (len(layers), sum(layers))
        if not known or (fits and not from_folder):
            state.plan = replace(state.plan, layers=layers)

    def _plan_for(self, point: StartingPoint) -> Plan:
        """Where the state dictates the split, the layers move again once it has been loaded."""
        state = self._state
        plan = state.target or state.plan
        layers = state.expected.plan.layers
        if not point.own_split or plan.layers == layers:
            return plan
        self._reconfigurer.postpone()
        if state.operator_pinned and state.plan.layers not in (layers, ()):
            state.queue.insert(0, Request(action="repartition", change=Plan(state.plan.layers)))
        state.fallbacks = []
        if layers:  # A script says what its own split is once it has started.
            state.plan = replace(state.plan, layers=layers)
        return replace(state.plan, layers=layers)


def _address_of(nodes: list[NodeStatus], node: int) -> str:
    """Node 0's supervisor reaches Redis over loopback, so only the others know its address."""
    if nodes[node].node != 0:
        return nodes[node].address
    return next((other.master_seen_as for other in nodes if other.node != 0), nodes[node].address)
