"""The controller's state machine: generations start, stop, fail and follow each other.

It is told the time and reads the roster; all that it decides ends up in the record's order.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from failslow.config.job import DEFAULT_MAX_RESTARTS, Job
from failslow.control import resume as resuming
from failslow.control.journal import Journal
from failslow.control.record import Ending, Record, Stage, bundled_facts
from failslow.control.requests import Request
from failslow.control.roster import Roster
from failslow.control.vigil import Vigil
from failslow.layout import Plan
from failslow.measure import Step
from failslow.protocol import Failure, Launch, NodeStatus, Resume, Stop, Stopped, Workers
from failslow.storage.checkpoints import CheckpointStore

_LONGEST_BACK_OFF_SECONDS = 60
_DIAGNOSIS_SECONDS = 10
# A network file system may take a moment to show the token to other nodes.
_TOKEN_SECONDS = 2.5


class Listener(Protocol):
    def settle(self, refusal: str | None, out_of_memory: bool = False) -> None:
        """The active request has been carried out, or cannot be."""

    def ran_out_of_memory(self, plan: Plan, fallback: Plan) -> None:
        """A plan that had been in force was given up."""

    def node_replaced(self, node: int) -> None:
        """Its slots are now other hardware."""

    def generation_cleared(self) -> None:
        """Its workers are gone, and no more of its steps will be reported."""


class Lifecycle:
    def __init__(
        self,
        job: Job,
        record: Record,
        roster: Roster,
        vigil: Vigil,
        journal: Journal,
        listener: Listener,
    ) -> None:
        self._job, self._record, self._roster, self._vigil = job, record, roster, vigil
        self._journal, self._listener = journal, listener
        self._store = CheckpointStore(job.ckpt_dir)
        self._now = 0.0

    def tick(self, now: float) -> None:
        """Go as far as the nodes' latest statuses allow."""
        self._now, record = now, self._record
        handlers: dict[Stage, Callable[[], None]] = {
            Stage.GATHERING: self._gather,
            Stage.STARTING: self._watch,
            Stage.RUNNING: self._watch,
            Stage.STOPPING: self._watch,
            Stage.DIAGNOSING: self._diagnose,
            Stage.CLEARING: self._clear,
        }
        while (stage := record.stage) in handlers:
            self._muster()
            if record.stage == stage:
                handlers[stage]()
            if record.stage == stage:
                break

    def step_finished(self, step: Step) -> None:
        record = self._record
        record.step = step.step
        if step.step > record.furthest_step:
            record.furthest_step, record.strikes, record.first_failure = step.step, 0, ""
        first = not record.stepped
        if first:
            record.stepped, record.resume = True, Resume()
            record.instruct(keep_handover=0)
            if record.stage == Stage.STARTING:
                self._enter(Stage.RUNNING)
        if record.active and record.target == step.plan and (first or record.order.stop == Stop.NO):
            if record.active.action == "rebalance" or first:
                record.adopt(step.plan)
                self._listener.settle(None)

    def restart(self, stop: Stop) -> None:
        """Stop the workers in order, so that the next generation can take the record's target."""
        self._record.instruct(stop=max(stop, self._record.order.stop))
        self._enter(Stage.STOPPING)

    def end(self, ending: Ending) -> None:
        """Save and exit. A signal's deadline overrides an ending that has none."""
        record = self._record
        if record.ending and (record.ending.signal or not ending.signal):
            return
        record.ending = ending
        self._journal.event("stop_requested", f"{ending.reason}: saving", reason=ending.reason)
        record.instruct(stop=Stop.SAVE, stop_signal=ending.signal)
        if record.stage == Stage.RUNNING:
            self._enter(Stage.STOPPING)

    def stop_declined(self, problem: str) -> None:
        """The workers could put their state nowhere, and so train on."""
        record, ending = self._record, self._record.ending
        if record.order.stop == Stop.NO or record.stage not in (Stage.STARTING, Stage.STOPPING):
            return
        if ending and ending.signal:
            return self.exit(1, f"{ending.reason}. {problem}")
        record.ending = None
        record.instruct(stop=Stop.NO, stop_signal=0)
        self._enter(Stage.RUNNING if record.stepped else Stage.STARTING)
        self._give_up_target(problem)

    def exit(self, code: int, reason: str) -> None:
        self._roster.dismiss_outsiders(code, reason)
        dismissed = dict(self._roster.dismissed)
        self._record.instruct(
            intent="exit", exit_code=code, exit_reason=reason, dismissed=dismissed
        )
        self._enter(Stage.ENDED)

    def _enter(self, stage: Stage) -> None:
        self._record.stage, self._record.entered_at = stage, self._now

    def _muster(self) -> None:
        record, roster = self._record, self._roster
        roster.admit(self._now, vacancies_open=record.stage == Stage.GATHERING)
        conflicts, roster.conflicts = roster.conflicts, []
        for conflict in conflicts:
            self._journal.event("node_refused", conflict, "warning", reason=conflict)
        while roster.warnings:
            self._journal.event("arguments_differ", roster.warnings.pop(0), "warning")
        record.instruct(members=tuple(roster.members), dismissed=dict(roster.dismissed))
        if status := roster.signalled():
            number, deadline = status.signal, self._now + self._job.settings.grace
            reason = f"Stopped by signal {number} on {status.host}"
            self.end(Ending(code=128 + number, reason=reason, signal=number, deadline=deadline))
        ending = record.ending
        if conflicts and not self._under_way():
            self.exit(2, conflicts[0])
        elif ending and ending.deadline and self._now > ending.deadline:
            grace = self._job.settings.grace
            late = f"No save was done within --grace {grace:g}"
            self.exit(ending.code or 1, f"{ending.reason}. {late}")

    def _under_way(self) -> bool:
        return bool(self._record.generation) or self._roster.has_veterans()

    def _end_without_saving(self, ending: Ending) -> None:
        """No workers hold any state that could be saved."""
        saved = max(self._store.steps(), default=0)
        made = max(self._record.step, self._record.furthest_step)
        if made <= saved or self._job.kind == "script":
            return self.exit(ending.code, f"{ending.reason}, with nothing new to save")
        lost = f"steps {saved + 1} to {made} were lost in a failure before it"
        self.exit(ending.code if ending.signal else 1, f"{ending.reason}; {lost}")

    def _workers(self) -> list[Workers | None]:
        """By node; None where the current generation has not been heard of."""
        return [
            status.workers
            if status and status.workers.generation == self._record.generation
            else None
            for status in self._roster.statuses()
        ]

    def _gather(self) -> None:
        record, roster, now = self._record, self._roster, self._now
        absent = roster.absent(now)
        if record.ending and (absent or record.resume.source != "memory"):
            return self._end_without_saving(record.ending)
        for node in absent if self._under_way() else ():
            farewell = (1, f"Node {node} was replaced by a spare while it was cut off")
            if host := roster.swap_in_spare(node, now, farewell):
                self._announce_spare(node, host)
                return self._muster()
        if absent and now - record.entered_at > self._job.settings.join_timeout:
            return self.exit(
                1,
                f"Node rank(s) {absent} did not join within {self._job.settings.join_timeout:g} s. "
                "Start them with the same command, or raise --join-timeout",
            )
        self._vigil.waiting_for(absent, now - record.entered_at)
        nodes = [status for status in roster.statuses() if status]
        if absent or len(nodes) < self._job.nnodes or now < record.not_before:
            return
        if any(node.order_seen != record.order.serial or node.workers.alive for node in nodes):
            return
        shared = all(node.shares_checkpoints for node in nodes)
        if shared or record.generation or roster.settled_for(now) > _TOKEN_SECONDS:
            self._launch(nodes, shared)

    def _announce_spare(self, node: int, host: str) -> None:
        message = f"The spare on {host} takes the place of node {node}"
        self._journal.event("node_replaced", message, node=node, host=host)
        self._listener.node_replaced(node)

    def _launch(self, nodes: list[NodeStatus], shared: bool) -> None:
        record, job = self._record, self._job
        plan = record.target or record.plan
        first_node = plan.slot_of(0) // job.nproc_per_node
        if not nodes[first_node].free_port:
            if self._now - record.entered_at > job.settings.join_timeout:
                self.exit(1, f"No port of --master-port is free on node {first_node}. Widen it")
            return
        seen = (node.workers.generation for node in nodes)
        generation = max(record.generation, self._store.fenced_generation(), *seen) + 1
        try:
            # Only once the fence has moved is it certain which checkpoint is the newest.
            self._store.hand_fence_to(generation)
            record.resume = resuming.choose(job, record.resume, nodes, self._store, self._journal)
        except (resuming.NothingToResume, OSError) as error:
            return self.exit(1, str(error))
        if record.resume.source == "nothing":
            plan = self._with_first_split(plan)
            if plan.slot_of(0) // job.nproc_per_node != first_node:
                return self._launch(nodes, shared)
        self._vigil.launching(nodes, shared)
        launch = Launch(
            generation=generation,
            plan=plan,
            resume=record.resume,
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
            keep_handover=record.resume.generation,
            device_timing=job.settings.device_timing and record.resume.step < record.timed_until,
        )
        record.step, record.suspicion = record.resume.step, ""
        record.stepped = record.announced = False
        if record.resume.source != "memory":
            record.durable_at = self._now
        self._vigil.deadlines.restart(self._now)
        self._enter(Stage.STARTING)

    def _with_first_split(self, plan: Plan) -> Plan:
        """Fresh weights depend on the split, so layers move only once there are weights to move."""
        record, facts = self._record, bundled_facts(self._job)
        layers = facts.plan.layers if facts else ()
        if plan.layers == layers:
            return plan
        record.target = None
        if record.active and not record.active.nodes:
            record.queue.insert(0, record.active)
            record.active = None
        elif record.active:
            self._listener.settle(None)
        if record.held and record.plan.layers != layers:
            record.queue.insert(0, Request(action="restart", change=Plan(record.plan.layers)))
        record.fallbacks = []
        if facts:  # A script says what its own split is once it has started.
            record.plan = replace(record.plan, layers=layers)
        return replace(record.plan, layers=layers)

    def _watch(self) -> None:
        record, workers = self._record, self._workers()
        self._vigil.learn_facts(workers)
        stops = [each.stopped if each else None for each in workers]
        if all(stops):
            # A trainer that has finished may still have its own things to write.
            if not (stops[0] and stops[0].finished) or not any(w and w.alive for w in workers):
                return self._begin_clearing()
        if any(each and each.failures for each in workers):
            return self._begin_clearing()
        nothing_to_save = not record.stepped and record.resume.source != "memory"
        if record.ending and nothing_to_save and record.facts and record.facts.resumes:
            if not any(each and each.facts for each in workers):
                return self._end_without_saving(record.ending)
        match self._vigil.look(workers, self._now):
            case "lost":
                self._begin_clearing()
            case "hang":
                record.instruct(intent="diagnose")
                self._enter(Stage.DIAGNOSING)

    def _diagnose(self) -> None:
        workers = self._workers()
        answered = all(each and (each.diagnosis or not each.alive) for each in workers)
        if answered or self._now - self._record.entered_at > _DIAGNOSIS_SECONDS:
            self._vigil.name_hang(workers)
            self._begin_clearing()

    def _begin_clearing(self) -> None:
        self._record.instruct(intent="clear")
        self._enter(Stage.CLEARING)

    def _clear(self) -> None:
        record = self._record
        absent = self._roster.absent(self._now)
        for node, status in enumerate(self._roster.statuses()):
            if node not in absent:
                if not status or status.order_seen != record.order.serial or status.workers.alive:
                    if self._now - record.entered_at > self._job.settings.join_timeout:
                        self.exit(1, f"Node {node} has workers that cannot be killed. Reboot it")
                    return
        self._listener.generation_cleared()
        workers = self._workers()
        stops = [each.stopped for each in workers if each and each.stopped]
        # A script may have been in the middle of its work after training, such as an export.
        cut_short = not self._job.trainer and any(
            each and each.alive and each.stopped and each.stopped.finished for each in workers
        )
        self._enter(Stage.GATHERING)
        if len(stops) == len(workers) and not cut_short:
            self._after_stop(max(stops, key=lambda stopped: stopped.problem))
        else:
            self._after_failure(*self._vigil.name_failure(workers, absent))

    def _after_stop(self, stopped: Stopped) -> None:
        record, launch = self._record, self._record.order.launch
        assert launch
        ending, step = record.ending, stopped.step or record.step
        record.step = step
        if stopped.state == "memory" or (stopped.state == "disk" and not launch.shared_checkpoints):
            record.resume = Resume(source="memory", step=step, generation=record.generation)
        elif stopped.state == "disk":
            record.resume = Resume()
        record.instruct(keep_handover=record.resume.generation)
        saved = f" at step {step}"
        if stopped.state == "disk" and launch.shared_checkpoints:
            saved += f", saved in {self._job.ckpt_dir}"
        elif stopped.state == "disk":
            saved += f". To resume, copy every node's {self._job.ckpt_dir}/parts into one folder"
        if stopped.problem:
            self._after_failed_save(stopped)
        elif stopped.finished and self._job.settings.on_success:
            self._enter(Stage.FINISHING)
        elif stopped.finished and not record.furthest_step and self._job.trainer:
            self.exit(0, f"Training had already finished{saved}. Raise --iter to go on")
        elif stopped.finished:
            self.exit(0, f"Training finished{saved}")
        elif ending and stopped.state != "memory":
            self.exit(ending.code, ending.reason + saved)
        elif stopped.own_reason:
            self.exit(0, stopped.own_reason + saved)
        elif record.active:
            record.reason = record.active.reason
            self._swap_drained_nodes()
        elif ending or (record.facts and record.facts.resumes):
            record.reason = ending.reason if ending else "a worker was signalled, and saved"
        else:
            record.reason = "a worker was signalled, and the script does not resume"
            self._strike(record.reason)

    def _swap_drained_nodes(self) -> None:
        assert self._record.active
        for node in self._record.active.nodes:
            farewell = (0, f"Node {node} has been drained; a spare has taken its place")
            if host := self._roster.swap_in_spare(node, self._now, farewell):
                self._announce_spare(node, host)
            else:
                return self._give_up_target("The spare has gone")

    def _after_failed_save(self, stopped: Stopped) -> None:
        record, ending = self._record, self._record.ending
        problem = f"Step {record.step} could not be saved: {stopped.problem}"
        if ending and (ending.signal or stopped.state != "memory"):
            # Orchestrators start a job again after 128 + N, which an operator's stop must not do.
            resumes = record.facts and record.facts.resumes
            code = 1 if resumes or not ending.signal else 128 + ending.signal
            return self.exit(code, f"{ending.reason}. {problem}")
        # The state is safe in memory, so the job goes on, or tries its last save again.
        record.ending, record.reason = None, problem
        self._give_up_target(problem)
        if stopped.finished or stopped.state != "memory":
            self._strike(problem)

    def _after_failure(self, story: str, failure: Failure | None) -> None:
        record, launch = self._record, self._record.order.launch
        assert launch
        cause, record.reason = failure.cause if failure else None, story
        on_trial = launch.plan == record.target != record.plan and not record.stepped
        if record.ending and record.resume.source != "memory":
            code = record.ending.code if record.ending.signal else 1
            self.exit(code, f"{record.ending.reason}, but nothing was saved: {story}")
        elif cause == "input" and not on_trial and record.resume.source != "memory":
            self.exit(1 if record.furthest_step else 2, story)
        elif failure and cause == "state" and launch.resume.source == "disk":
            if not launch.shared_checkpoints:
                return self.exit(1, f"{story}. All nodes need the same checkpoint folder")
            resuming.discard(self._store, launch.resume.step, failure.summary, self._journal)
        elif on_trial:
            refusal = f"The new workers could not make a step, so the old plan stays: {story}"
            self._give_up_target(refusal, out_of_memory=cause == "memory")
            record.reason = refusal
        elif cause == "memory" and record.active and record.active.action == "rebalance":
            self._give_up_target(f"The old micro-batches stay: {story}", out_of_memory=True)
        elif cause == "memory" and record.fallbacks and record.resume.source != "memory":
            given_up, record.plan = record.plan, record.fallbacks.pop()
            self._listener.ran_out_of_memory(given_up, record.plan)
        else:
            if cause == "state":
                record.resume = Resume()
            if record.active and record.active.nodes and record.stepped:
                self._swap_drained_nodes()
            self._strike(story)

    def _give_up_target(self, why: str, out_of_memory: bool = False) -> None:
        self._record.target = None
        self._listener.settle(why, out_of_memory)

    def _strike(self, story: str) -> None:
        record, allowed = self._record, self._job.settings.max_restarts
        if allowed is None:
            resumes = record.facts.resumes if record.facts else self._job.kind == "megatron"
            allowed = DEFAULT_MAX_RESTARTS if resumes else 0
        record.strikes += 1
        record.first_failure = record.first_failure or story
        if record.strikes > allowed:
            return self.exit(
                1, f"Gave up after {allowed} restart(s). The first failure: {record.first_failure}"
            )
        if record.strikes > 1:
            record.not_before = self._now + min(
                _LONGEST_BACK_OFF_SECONDS, 2 ** (record.strikes - 2)
            )


def _address_of(nodes: list[NodeStatus], node: int) -> str:
    """Node 0's supervisor reaches Redis over loopback, so only the others know its address."""
    if nodes[node].node != 0:
        return nodes[node].address
    return next((other.master_seen_as for other in nodes if other.node != 0), nodes[node].address)
