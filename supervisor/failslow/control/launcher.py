"""Choose a generation's state and plan, and order its start."""

from collections.abc import Callable
from dataclasses import replace

from failslow.config.job import Job
from failslow.control import resume as resuming
from failslow.control.checkpoint_folder import CheckpointFolder, StartingPoint
from failslow.control.requests import Request
from failslow.control.state import Record, bundled_facts
from failslow.protocol.orders import Launch, NodeStatus, Stop
from failslow.topology.layout import Plan


class CannotLaunch(Exception):
    """The message says why, and what to do."""


class Launcher:
    def __init__(
        self, job: Job, record: Record, folder: CheckpointFolder, request_done: Callable[[], None]
    ) -> None:
        self._job, self._record, self._folder = job, record, folder
        self._request_done = request_done

    def launch(self, nodes: list[NodeStatus], shared: bool, now: float) -> bool:
        """False while it has to wait for the disk or for a port."""
        record, job = self._record, self._job
        if not (point := self._starting_point(nodes, now)):
            return False
        plan = self._plan_for(point)
        first_node = plan.slot_of(0) // job.nproc_per_node
        if not nodes[first_node].free_port:
            if now - record.entered_at > job.settings.join_timeout:
                raise CannotLaunch(
                    f"No port of --master-port is free on node {first_node}. Widen it"
                )
            return False
        resume = record.resume = point.resume
        launch = Launch(
            generation=point.generation,
            plan=plan,
            resume=resume,
            rendezvous_addr=_address_of(nodes, first_node),
            rendezvous_port=nodes[first_node].free_port,
            shared_checkpoints=shared,
        )
        test = record.order.directives.test if not record.generation else None
        record.direct(micro_batches=plan.micro_batches, test=test)
        record.instruct(
            intent="run",
            launch=launch,
            stop=Stop.SAVE if record.ending else Stop.NO,
            new_split=False,
            keep_handover=resume.generation,
            device_timing=job.settings.device_timing and resume.step < record.timed_until,
        )
        record.step, record.suspicion, record.clear_at = resume.step, "", None
        record.stepped = record.announced = False
        if resume.source != "memory":
            record.saved_step, record.durable_at = resume.step, now
        return True

    def _starting_point(self, nodes: list[NodeStatus], now: float) -> StartingPoint | None:
        record, patience = self._record, self._job.settings.join_timeout
        generation = max(record.generation, *(node.workers.generation for node in nodes)) + 1
        if resuming.is_in_memory(record.resume, nodes):
            return StartingPoint(generation, record.resume)
        if record.unreadable_since and now - record.unreadable_since > patience:
            raise CannotLaunch(
                f"The checkpoint folder could not be used for {patience:g} s: "
                f"{record.storage_problem}. Nothing in it was changed. Mend it, and run the same "
                "command again"
            )
        try:
            return self._folder.starting_point(generation, now)
        except resuming.NothingToResume as error:
            raise CannotLaunch(str(error)) from error

    def _plan_for(self, point: StartingPoint) -> Plan:
        """Where the state dictates the split, the layers move again once it has been loaded."""
        record, facts = self._record, bundled_facts(self._job)
        plan = record.target or record.plan
        if point.layers is None:
            return plan
        layers = point.layers or (facts.plan.layers if facts else ())
        if plan.layers == layers:
            return plan
        record.target = None
        if record.active and not record.active.nodes:
            record.queue.insert(0, record.active)
            record.active = None
        elif record.active:
            self._request_done()
        if record.held and record.plan.layers not in (layers, ()):
            record.queue.insert(0, Request(action="restart", change=Plan(record.plan.layers)))
        record.fallbacks = []
        if layers:  # A script says what its own split is once it has started.
            record.plan = replace(record.plan, layers=layers)
        return replace(record.plan, layers=layers)


def _address_of(nodes: list[NodeStatus], node: int) -> str:
    """Node 0's supervisor reaches Redis over loopback, so only the others know its address."""
    if nodes[node].node != 0:
        return nodes[node].address
    return next((other.master_seen_as for other in nodes if other.node != 0), nodes[node].address)
