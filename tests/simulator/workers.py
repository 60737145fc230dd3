"""Scripted agents and workers. They keep the protocol, and take their time over it."""

import collections
from dataclasses import dataclass, replace

from failslow.protocol import events
from failslow.protocol.orders import Order, Stop
from failslow.protocol.reports import (
    Diagnosis,
    Diverged,
    Failure,
    MoveFailed,
    NodeStatus,
    Notice,
    StepSummary,
    Stopped,
    Workers,
)
from failslow.protocol.snapshots import SnapshotId, Stored
from tests.simulator.memory import Memory, complete, make_room

SAVE_INTERVAL = 4
# The chance that a node gets on with its part of a stop in one tick.
PROMPTNESS = 0.7


@dataclass
class Group:
    """One generation's workers on one node."""

    agent: "Agent"
    run: "Run"
    alive: bool = True
    stuck: bool = False
    stopped: Stopped | None = None
    failures: tuple = ()
    diverged: tuple = ()
    diagnosed: bool = False

    def fail(self, summary, cause="error"):
        self.failures += (Failure(rank=0, time=0, summary=summary, cause=cause),)
        self.stuck = True


class Agent:
    def __init__(self, world, name, node):
        self.world, self.name, self.node = world, name, node
        self.order, self.group = Order(), None
        self.memory = Memory()
        self.signal = self.cut_until = self._waited = 0
        self.gone = False
        self._orders, self._outbox = collections.deque(), collections.deque()
        self._said = (None, None)

    @property
    def stop(self):
        return Stop.SAVE if self.signal else self.order.stop

    def send(self, report):
        self._outbox.append((self.world.now + self.world.delay(), report))

    def arrivals(self):
        """What reaches the controller now, in the order that it was sent."""
        now = self.world.now
        while self._outbox and self._outbox[0][0] <= now and self.cut_until <= now:
            yield self._outbox.popleft()[1]

    def hear(self, order):
        if order is not (self._orders[-1][1] if self._orders else self.order):
            self._orders.append((self.world.now + self.world.delay(), order))

    def tick(self):
        now = self.world.now
        while self._orders and self._orders[0][0] <= now and self.cut_until <= now:
            self.order = self._orders.popleft()[1]
        leaving = self._obey(self.order)
        self.send(self._status(leaving))
        if leaving:
            if self.order.store and self.name in self.order.members:
                self.world.stored[self.order.store.snapshot] |= self.memory.nodes_in(
                    self.order.store.snapshot
                )
            self.vanish()

    def vanish(self):
        self.gone, self.memory = True, Memory()
        if self.group:
            self.group.alive = False

    def _obey(self, order):
        """True if it must leave."""
        member, group = self.name in order.members, self.group
        if self.name in order.dismissed or (order.intent == "exit" and (member or self.node == 0)):
            return True
        # One that came too late to be heard waits for a node 0 that has gone.
        self._waited += order.intent == "exit"
        if self._waited > self.world.job.settings.join_timeout:
            return True
        latest = group.run.generation if group else 0
        if group:
            if order.intent == "clear" or order.launch.generation != latest or not member:
                group.alive = False
            group.diagnosed |= order.intent == "diagnose"
        if order.intent == "run" and order.launch.generation > latest and member:
            run = self.world.run_of(order.launch)
            self.group = run.groups[order.members.index(self.name)] = Group(self, run)
        return False

    def _status(self, leaving):
        group, order = self.group, self.order
        outline = (order.serial, self.signal, leaving, *self.memory.outline())
        if group:
            run = group.run
            outline += (
                *vars(group).values(),
                run.activity,
                run.phase,
                bool(run.info),
                run.move_failed,
            )
        if outline != self._said[0]:
            status = NodeStatus(
                agent=self.name,
                node=self.node,
                host=self.name,
                address="",
                master_seen_as="",
                order_seen=order.serial,
                warm=True,
                free_port=1,
                shares_checkpoints=True,
                shm_room=1 << 40,
                memory_room=1 << 40,
                snapshots=self.memory.holdings(self.world.job.nnodes),
                stored=order.store and Stored(order=order.store_id),
                signal=self.signal,
                leaving=leaving,
                workers=self._workers(group) if group else Workers(),
            )
            self._said = (outline, status)
        return self._said[1]

    def _workers(self, group):
        run, handed = group.run, self.memory.handed_over
        return Workers(
            generation=run.generation,
            alive=group.alive,
            trainer_info=run.info,
            phase=run.phase,
            activity=run.activity,
            stopped=group.stopped,
            secured=group.stopped,
            handed_over=handed.step if handed and handed.generation == run.generation else None,
            moved=run.moved,
            move_failed=run.move_failed,
            diverged=group.diverged,
            failures=group.failures,
            diagnosis=Diagnosis(frozen=(), positions=()) if group.diagnosed else None,
        )


class Run:
    """One generation's workers on all nodes, which move together or not at all."""

    def __init__(self, world, launch):
        self.world, self.launch, self.generation = world, launch, launch.generation
        self.groups = {}
        self.step, self.activity, self.phase, self.info = launch.resume.step, 0, "startup", None
        self.doubted = False
        """A node was cut off, so the controller may rightly take these workers for lost."""
        self._vote, self._deaf_until = Stop.NO, 0
        self._applied = self._save_id = None
        self._retry_save = False
        self._outcome = None
        self.moved, self.move_failed = 0, None
        self._move = self._tried = None
        self._kept = self._latest = launch.resume.snapshot
        self._writing = self._proven = False

    @property
    def healthy(self):
        groups = self.groups.values()
        complete = len(groups) == self.world.job.nnodes
        return complete and all(group.alive and not group.stuck for group in groups)

    @property
    def has_saved_and_stopped(self):
        return bool(self._outcome and self._outcome.state == "disk")

    def tick(self):
        if self._outcome:
            return self._leave()
        agents = [group.agent for group in self.groups.values()]
        if not self.healthy or any(agent.cut_until > self.world.now for agent in agents):
            return
        finished = self.step == self.world.steps
        if not self.info:
            self._load()
        elif self._writing:
            self._writing = not self._write(agents, handed_over=False)
        elif finished or self._vote == Stop.SAVE:
            self._stop_on_disk(finished)
        elif self._vote == Stop.HAND_OVER:
            return self._hand_over(agents)
        elif self._move:
            return self._move_layers(agents)
        else:
            self._train(agents)
        self.activity += 1
        deaf = self.world.now < self._deaf_until
        self._vote = Stop.NO if deaf else max(agent.stop for agent in agents)

    def _load(self):
        world, resume = self.world, self.launch.resume
        first, manifest = self.groups[0], world.disk.manifests.get(resume.step)
        if resume.snapshot:
            memories = [group.agent.memory for group in self.groups.values()]
            if resume.snapshot not in complete(memories, world.job.nnodes) - world.rotten:
                return first.fail("The state in memory is not whole", "state")
        elif resume.source == "disk":
            if world.disk.trouble in ("unreadable", "blocked") or not manifest:
                return first.fail("The checkpoint cannot be read", "storage")
            if resume.step in world.disk.rotten:
                return first.fail("It is not as it was saved", "state")
        self.info = world.trainer_info(self.launch)
        self.launch = self.launch.model_copy(update={"plan": self.info.plan})

    def _train(self, agents):
        world, shares = self.world, ("shares", *agents[0].order.directives.micro_batches)
        if {self.launch.plan.layers, shares} & world.too_large:
            return self.groups[0].fail("out of memory", "memory")
        if world.bad_steps:
            world.bad_steps -= 1
            group = self.groups[len(agents) - 1]
            group.diverged = (Diverged(rank=0, step=self.step + 1, reason="NaN"),)
            group.stuck = True
            return
        self.step, self.phase = self.step + 1, "step"
        world.stepped_in = self.generation
        self._follow_step(agents)
        directives = agents[0].order.directives
        if all(agent.order.directives.serial == directives.serial for agent in agents):
            self._retry_save |= self._save_id not in (None, directives.save_id)
            self._applied, self._save_id = directives.serial, directives.save_id
            self._move = directives.move if directives.move != self._tried else None
        for node, group in self.groups.items():
            times = {"time_ms": 1000, "ended_at": world.now, "applied": self._applied or 0}
            where = {"node": node, "generation": self.generation, "step": self.step}
            group.agent.send(StepSummary(**where, **times, loss=1.0, moved=self.moved))
        if self.step % SAVE_INTERVAL == 0 or self._retry_save:
            self._save(world.any_split)

    def _save(self, any_split):
        problem = self.world.disk.publish(self.generation, self.step, self.launch, any_split)
        self._retry_save = bool(problem)
        failed = problem and events.CheckpointFailed(problem, step=self.step)
        self._tell(failed or events.CheckpointSaved("Saved", step=self.step, seconds=0))
        return problem

    def _stop_on_disk(self, finished):
        self.phase = "save"
        if not (problem := self._save(self.world.any_split)):
            self._outcome = Stopped(step=self.step, state="disk", finished=finished)
        elif self._vote:
            self._tell(events.StopDeclined(problem, step=self.step))
            self._deaf_until = self.world.now + 2

    def _follow_step(self, agents):
        world, nnodes = self.world, self.world.job.nnodes
        for agent in agents if not self._proven else ():
            agent.memory.handed_over = None
            if not world.interval:
                agent.memory.own, self._kept, self._latest = {}, None, None
        self._proven = True
        if not world.interval:
            return
        copied = self._latest == self._kept
        if not copied:
            for node in range(nnodes):
                copies = self.groups[(node + 1) % nnodes].agent.memory.copies
                if self._latest not in copies and world.random.random() < PROMPTNESS:
                    make_room(copies, self._kept)
                    copies[self._latest] = node
            copied = all(self._latest in agent.memory.copies for agent in agents)
        if copied and self.step % world.interval == 0 and self.step < world.steps:
            self._kept, self._writing = self._latest, True

    def _write(self, agents, handed_over):
        """True once every node has its part."""
        snapshot = self._latest = SnapshotId(self.generation, self.step)
        for node, group in self.groups.items():
            memory = group.agent.memory
            if snapshot not in memory.own:
                make_room(memory.own, self._kept)
            if self.world.random.random() < PROMPTNESS:
                memory.own[snapshot] = node
                memory.handed_over = snapshot if handed_over else None
        if handed_over:
            return all(agent.memory.handed_over == snapshot for agent in agents)
        return all(snapshot in agent.memory.own for agent in agents)

    def _hand_over(self, agents):
        self.phase = "handover"
        if self._write(agents, handed_over=True):
            self._outcome = Stopped(step=self.step, state="memory")
        self.activity += 1

    def _move_layers(self, agents):
        self.phase, self.activity = "handover", self.activity + 1
        if not self._write(agents, handed_over=True):
            return
        move = self._tried = self._move
        self._move, self._proven, self._vote = None, False, Stop.NO
        if self.world.bad_moves:
            self.world.bad_moves -= 1
            self.move_failed = MoveFailed(move=move.id, reason="the checksum differs")
        else:
            plan, self.moved = replace(self.launch.plan, layers=move.layers), move.generation
            self.launch = self.launch.model_copy(update={"plan": plan})

    def _leave(self):
        for group in self.groups.values():
            if group.alive and not group.stuck and self.world.random.random() < PROMPTNESS:
                group.stopped, group.alive = self._outcome, False

    def _tell(self, event):
        self.groups[0].agent.send(Notice.of(event))
