"""Follow the nodes' snapshots: which is usable, which is set aside, which is stored at the end."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from failslow.config.job import Job
from failslow.control.nodes.membership import NodeMembership
from failslow.control.recovery import inheritance
from failslow.control.recovery.decisions import FollowUp
from failslow.control.state import MAX_FAILED_STARTS, ControllerState
from failslow.protocol import events
from failslow.protocol.orders import Resume
from failslow.protocol.reports import NodeStatus
from failslow.protocol.snapshots import Holding, SnapshotId
from failslow.runlog.event_log import EventLog
from failslow.storage.snapshots import stored

_LOOK_SECONDS = 0.5


def newest_complete(
    nodes: Iterable[NodeStatus], world_size: int, set_aside: Collection[SnapshotId]
) -> Holding | None:
    """Of those of which these nodes have every rank's part, or its copy."""
    by_snapshot: dict[SnapshotId, list[Holding]] = defaultdict(list)
    for node in nodes:
        for holding in node.snapshots:
            if holding.world_size == world_size and holding.snapshot not in set_aside:
                by_snapshot[holding.snapshot].append(holding)
    for _, held in sorted(by_snapshot.items(), reverse=True):
        ranks = {rank for each in held for rank in each.ranks}
        copies = {rank for each in held for rank in each.copies} - ranks
        if len(ranks) + len(copies) == world_size:
            return held[0].model_copy(update={"ranks": (), "copies": tuple(sorted(copies))})
    return None


def newest_copied(
    nodes: Iterable[NodeStatus], world_size: int, set_aside: Collection[SnapshotId]
) -> SnapshotId | None:
    """Of those that would stay complete without any one of these nodes."""
    holders: dict[SnapshotId, Counter[int]] = defaultdict(Counter)
    for node in nodes:
        for holding in node.snapshots:
            holders[holding.snapshot].update({*holding.ranks, *holding.copies})
    twice = (
        snapshot
        for snapshot, counts in holders.items()
        if len(counts) == world_size and min(counts.values()) > 1 and snapshot not in set_aside
    )
    return max(twice, default=None)


class SnapshotWatch:
    def __init__(
        self, job: Job, state: ControllerState, membership: NodeMembership, event_log: EventLog
    ) -> None:
        self._job, self._state = job, state
        self._membership, self._event_log = membership, event_log
        self._looked_at = 0.0
        self._storing_since: float | None = None

    def glance(self, now: float) -> None:
        """While the job runs, it is only for show and for the watchdog's patience."""
        if now - self._looked_at > _LOOK_SECONDS:
            self.look(now)

    def look(self, now: float) -> None:
        state, self._looked_at = self._state, now
        nodes, before = self._membership.present(now), state.last_good_step
        size, set_aside = state.topology.world_size, state.snapshots_set_aside
        state.snapshot = newest_complete(nodes, size, set_aside)
        state.copied_snapshot = newest_copied(nodes, size, set_aside)
        if state.last_good_step > before:
            state.durable_at = now

    def take_over(self, nodes: Collection[NodeStatus], now: float) -> str:
        """Call before a supervisor's first launch. Returns why the job must not start, if so."""
        state, run = self._state, self._state.order.run.id
        wiped = {each for node in nodes for each in inheritance.wiped(run, node)}
        held = [each for node in nodes for each in node.snapshots if each.snapshot not in wiped]
        verdict = inheritance.judge(self._job, run, state.inheritance, held, state.saved_step)
        new = sorted(set(verdict.passed_over).difference(state.passed_over))
        state.passed_over += wiped.union(new).difference(state.passed_over)
        if new and verdict.reason:
            step = new[-1].step
            message = f"The snapshot of step {step} is passed over, as {verdict.reason}"
            self._event_log.write(
                events.SnapshotSetAside(message, step=step, reason=verdict.reason)
            )
        self.look(now)
        return verdict.refusal

    def judge(self, decided: FollowUp) -> None:
        """Of the snapshot that the last generation started from."""
        state, launch = self._state, self._state.order.launch
        if decided.replays_from is not None:
            # All descend from the weights that keep giving a bad step.
            nodes = filter(None, self._membership.statuses())
            held = {each.snapshot for node in nodes for each in node.snapshots}
            state.failed_starts += list(held) * MAX_FAILED_STARTS
        if not (launch and (snapshot := launch.resume.snapshot)):
            return
        if decided.snapshot_damaged:
            state.damaged_snapshots.append(snapshot)
        elif decided.snapshot_suspect:
            state.failed_starts += [snapshot] * (MAX_FAILED_STARTS if decided.snapshot_fails else 1)
        if snapshot in state.snapshots_set_aside:
            state.resume = Resume()
            message = f"The snapshot of step {snapshot.step} is set aside: {decided.reason}"
            self._event_log.write(
                events.SnapshotSetAside(message, step=snapshot.step, reason=decided.reason)
            )

    def to_store(self, now: float) -> tuple[Holding | None, str]:
        """What would be lost with the nodes' memory, and a sentence about it.

        That no step could be made from a snapshot proves no damage, if the job gives up anyway.
        """
        state = self._state
        nodes = (status for status in self._membership.statuses() if status)
        there = {status.agent for status in self._membership.present(now)}
        # A node that is leaving stores its share too.
        nodes = (status for status in nodes if status.agent in there or status.leaving)
        unfit = [*state.damaged_snapshots, *state.passed_over]
        if state.divergence:
            # Nothing has shown that the weights which gave the bad step are finite.
            unfit.append(SnapshotId(state.generation, state.divergence.step - 1))
        newest = newest_complete(nodes, state.topology.world_size, unfit)
        saved = 0 if state.checkpoints_gone else max(state.saved_step, state.saved_in_parts)
        if not (newest and newest.storable and newest.snapshot.step > saved):
            return None, ""
        return newest, (
            f". The same command goes on from the snapshot of step {newest.snapshot.step}, unless "
            f"you delete {stored(self._job.ckpt_dir, newest.snapshot.step)}"
        )

    def store_first(self, wanted: Holding, now: float) -> str | None:
        """Have it stored while the job can still go on. Returns why that failed; None meanwhile."""
        state, nodes = self._state, self._membership.present(now)
        if state.order.store != wanted or self._storing_since is None:
            state.instruct(store=wanted, store_id=state.order.store_id + 1)
            self._storing_since = now
        told = [n.stored for n in nodes if n.stored and n.stored.order == state.order.store_id]
        if problem := max((each.problem for each in told), default=""):
            return problem
        if len(told) == len(nodes):
            return ""
        late = now - self._storing_since > self._job.settings.join_timeout
        return f"{self._job.ckpt_dir} does not answer" if late else None
