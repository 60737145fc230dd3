"""Read from the nodes' statuses how a generation has ended. None stands for a node not heard."""

from collections.abc import Iterable, Mapping, Sequence

from failslow.control.state import ControllerState, Divergence
from failslow.measure.step import Communicator
from failslow.probe.monitor import Position
from failslow.probe.stall import late_ranks
from failslow.protocol.reports import Failure, Stopped, Workers
from failslow.topology.layout import Topology

Nodes = Sequence[Workers | None]


def secured_state(nodes: Nodes) -> Stopped | None:
    """State that every rank has put away, whether or not all have lived to say so."""
    if said := next((node.secured for node in nodes if node and node.secured), None):
        return said
    steps = {node.handed_over if node else None for node in nodes}
    step = steps.pop() if len(steps) == 1 else None
    return None if step is None else Stopped(step=step, state="memory")


def orderly_stop(nodes: Nodes, state: ControllerState) -> Stopped | None:
    """None if the generation has failed."""
    stops = [node.stopped for node in nodes if node and node.stopped]
    whole = len(stops) == len(nodes)
    stopped = max(stops, key=lambda each: each.problem) if whole else secured_state(nodes)
    # Workers that were told to stop may all have died right after their save.
    saved, progress = state.good.saved_step, state.progress
    if not stopped and state.order.stop and progress.stepped and saved >= progress.step:
        return Stopped(step=saved, state="disk")
    if stopped and stopped.finished and not state.capabilities.exits_after_training:
        # A script may have been in the middle of its work after training, such as an export.
        return stopped if whole and not any(node and node.alive for node in nodes) else None
    return stopped


def move_failure(nodes: Nodes, state: ControllerState) -> str | None:
    """Why the workers have given up the live move that stands in the order."""
    move = state.order.directives.move
    said = (node.move_failed for node in nodes if node and node.move_failed)
    return next((each.reason for each in said if move and each.move == move.id), None)


def divergence(nodes: Nodes, topology: Topology) -> Divergence | None:
    """Any stage of a replica may have made the value that its last stage sees."""
    reports = [report for node in nodes if node for report in node.diverged]
    if not reports:
        return None
    first = min(reports, key=lambda report: (report.step, not report.local))
    replicas = {topology.replica_of(r.rank) for r in reports if r.local and r.step == first.step}
    ranks = [
        r for r in range(topology.world_size) if not replicas or topology.replica_of(r) in replicas
    ]
    return Divergence(step=first.step, ranks=tuple(ranks), reason=first.reason)


def first_exit(nodes: Nodes) -> Failure | None:
    """The first of a script's ranks to exit with status 0, or to leave its training loop."""
    return min(_exits(nodes), key=lambda each: each.time, default=None)


def _exits(nodes: Nodes) -> list[Failure]:
    heard = [node for node in nodes if node]
    together = all(node.all_stopped for node in heard)
    return [each for node in heard for each in node.exited + (() if together else node.left_early)]


def late_for_a_call(
    rows: Iterable[Sequence[int]], communicators: Mapping[int, Communicator]
) -> tuple[int, ...]:
    positions = [Position(*row) for row in rows if len(row) == len(Position._fields)]
    return late_ranks(positions, communicators)


def awaited_ranks(nodes: Nodes, communicators: Mapping[int, Communicator]) -> tuple[int, ...]:
    """Those of a script that their peers wait for in a call."""
    heard = [node.positions for node in nodes if node and node.positions is not None]
    rows = (row for positions in heard for row in positions)
    return late_for_a_call(rows, communicators) if len(heard) == len(nodes) else ()


def exited_rank_is_awaited(nodes: Nodes, communicators: Mapping[int, Communicator]) -> bool:
    exited = {each.rank for each in _exits(nodes)}
    return bool(exited and exited.intersection(awaited_ranks(nodes, communicators)))


def blame_early_exit(nodes: Nodes) -> Nodes:
    """Put a rank's exit with status 0 in place of failures that are only its echoes."""
    exited = first_exit(nodes)
    if not exited or any(f.cause != "echo" for node in nodes if node for f in node.failures):
        return nodes
    return [node and node.model_copy(update={"failures": (exited,)}) for node in nodes]
