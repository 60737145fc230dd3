"""Order a generation's start, with its size, its plan and its state."""

from failslow.control.changes.reconfiguration import Reconfigurer
from failslow.control.context import Context
from failslow.control.recovery.checkpoint_folder import CheckpointFolder
from failslow.control.recovery.good_state import GoodStateTracker
from failslow.control.recovery.resume import StartingPoint, needs_no_folder, usable_snapshot
from failslow.protocol.orders import Launch, Stop
from failslow.protocol.reports import NodeStatus


class CannotLaunch(Exception):
    """The message says why, and what to do."""


class Launcher:
    def __init__(
        self,
        context: Context,
        good: GoodStateTracker,
        folder: CheckpointFolder,
        reconfigurer: Reconfigurer,
    ) -> None:
        self._job, self._state = context.job, context.state
        self._good, self._folder, self._reconfigurer = good, folder, reconfigurer

    def launch(self, nodes: list[NodeStatus], shared: bool, now: float) -> bool:
        """False while it has to wait for the disk or for a port. It may raise NothingToResume."""
        state, job = self._state, self._job
        if not (point := self._starting_point(nodes, now)):
            return False
        if point.resume.snapshot and state.good.snapshot and not state.generation:
            self._reconfigurer.adopt_split(state.good.snapshot.layers)
        plan = self._reconfigurer.plan_for_launch(point.own_split)
        first_node = plan.slot_of(0) // job.nproc_per_node
        if not nodes[first_node].free_port:
            if now - state.entered_at > job.settings.join_timeout:
                raise CannotLaunch(
                    f"No port of --master-port is free on node {first_node}. Widen it"
                )
            return False
        self._good.launching(point, now)
        resume, addresses = point.resume, _addresses(nodes)
        launch = Launch(
            generation=point.generation,
            nnodes=state.nnodes,
            topology=state.topology,
            plan=plan,
            resume=resume,
            rendezvous_addr=addresses[first_node],
            rendezvous_port=nodes[first_node].free_port,
            shared_checkpoints=shared,
            copied=state.good.copied_snapshot if resume.snapshot else None,
            run=state.order.run.id,
            saved_step=state.good.saved_step,
            inherited=resume.generation < state.good.first_generation,
            peers=tuple(zip(addresses, (node.snapshot_port for node in nodes), strict=True)),
        )
        test = state.order.directives.test if not state.generation else None
        state.direct(micro_batches=plan.micro_batches, move=None, test=test)
        state.instruct(
            intent="run",
            launch=launch,
            stop=Stop.SAVE if state.requests.ending else Stop.NO,
            device_timing=job.settings.device_timing and resume.step < state.hangs.timed_until,
        )
        return True

    def _starting_point(self, nodes: list[NodeStatus], now: float) -> StartingPoint | None:
        state, patience = self._state, self._job.settings.join_timeout
        used = [max(node.workers.generation, node.workers.moved) for node in nodes]
        used += (held.snapshot.generation for node in nodes for held in node.snapshots)
        generation, snapshot = max(state.announced_generation, *used) + 1, usable_snapshot(state)
        if snapshot and needs_no_folder(state, snapshot):
            return StartingPoint(generation, snapshot)
        if state.storage.unreadable_since and now - state.storage.unreadable_since > patience:
            raise CannotLaunch(
                f"The checkpoint folder could not be used for {patience:g} s: "
                f"{state.storage.problem}. Nothing in it was changed. Mend it, and run the same "
                "command again"
            )
        return self._folder.starting_point(generation, snapshot, now)


def _addresses(nodes: list[NodeStatus]) -> list[str]:
    """Node 0's supervisor reaches Redis over loopback, so only the others know its address."""
    seen_as = next((other.master_seen_as for other in nodes if other.node != 0), None)
    return [node.address if node.node != 0 or seen_as is None else seen_as for node in nodes]
