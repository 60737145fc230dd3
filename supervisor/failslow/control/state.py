"""What the controller knows, kept where a successor can find it."""

import contextlib
import secrets
import time
from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel, ValidationError

from failslow.config.job import Job
from failslow.protocol.capabilities import TrainerInfo, bundled_info
from failslow.protocol.orders import Drill, Order, Resume
from failslow.protocol.requests import Request
from failslow.storage.checkpoints import CheckpointStore
from failslow.storage.files import patiently, write_atomically
from failslow.topology.split import Plan

_MAX_FALLBACKS = 4
_RECORD = "record.json"


class ControllerStart(BaseModel):
    """What node 0's agent tells the controller."""

    job: Job
    agent: str
    run_name: str
    redis_host: str
    redis_port: int
    log_folder: Path
    memory_folder: Path


class RunState(BaseModel):
    """Kept in the checkpoint folder, for the next supervisor on node 0."""

    format: int = 1
    run_name: str
    nnodes: int
    plan: Plan
    home: Plan | None = None
    """The healthy plan."""
    held: bool = False
    """An operator pinned the plan."""
    ended: bool = False

    @classmethod
    def load(cls, store: CheckpointStore) -> "RunState | None":
        try:
            return cls.model_validate_json(patiently((store.private / "state.json").read_bytes))
        except (OSError, ValidationError):
            return None

    def save(self, store: CheckpointStore) -> bool:
        """False if that failed. Checkpoints carry their plan too, so it costs little."""
        try:
            write_atomically(store.private / "state.json", self.model_dump_json(), durable=False)
        except OSError:
            return False
        return True


class JobState(StrEnum):
    GATHERING = "waiting"
    """For nodes, for the last workers to be gone, or out a back-off."""
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    DIAGNOSING = "diagnosing"
    CLEARING = "restarting"
    FINISHING = "finishing"
    """The --on-success command is running."""
    ENDED = "finished"


class Ending(BaseModel):
    """The job is to save and exit."""

    code: int
    reason: str
    signal: int = 0
    deadline: float | None = None
    excluded_hosts: tuple[str, ...] = ()
    problem: str = ""
    """Why the workers could not save so far."""


class Divergence(BaseModel):
    """A step that was not finite, until the job has got past it."""

    step: int
    ranks: tuple[int, ...]
    reason: str
    rolled_back: bool = False
    """The job has gone back to its last good state for it."""


class ControllerState(BaseModel):
    """Kept in node 0's memory folder, for a controller that takes over after a crash.

    Its times are on the host's monotonic clock.
    """

    order: Order
    job_state: JobState = JobState.GATHERING
    entered_at: float = 0
    not_before: float = 0
    plan: Plan
    """In force."""
    target: Plan | None = None
    """Asked for, but not yet proven by a step."""
    fallbacks: list[Plan] = []
    """The plans that led to it, for when it runs out of memory. The latest is last."""
    healthy_plan: Plan | None = None
    """The planner's healthy plan."""
    operator_pinned: bool = False
    """An operator chose the plan."""
    trainer_info: TrainerInfo | None = None
    resume: Resume = Resume()
    reason: str = "start"
    """Why the next, or the current, generation was started."""
    announced: bool = False
    stepped: bool = False
    """The current generation has made a step."""
    step: int = 0
    furthest_step: int = 0
    startup_ms: float = 0
    """From the first controller's start to the first step."""
    failures_in_a_row: int = 0
    """Unplanned restarts since the job last got further than ever before."""
    first_failure: str = ""
    """The first since then."""
    suspicion: str = ""
    """A hang or a lost node, which explains the workers' deaths that follow."""
    divergence: Divergence | None = None
    clear_at: float | None = None
    """The workers have nothing more to do, and are killed then if they have not all said so."""
    saved_step: int = 0
    """That of the newest checkpoint that is known to have been whole."""
    damaged: tuple[int, str] | None = None
    """A checkpoint that the workers found damaged, and how, until it has been set aside."""
    storage_problem: str = ""
    """The operator has been warned of it, and nothing has been saved since."""
    unreadable_since: float | None = None
    """Since then, no generation could be started for want of the checkpoint folder."""
    durable_at: float = 0
    """A crash would lose the work since then."""
    hang_kills: dict[str, int] = {}
    """How often the watchdog has killed the workers, by the place that they were in."""
    timed_until: int = 0
    """Kernels are timed up to this step, to catch a stuck GPU if it sticks again."""
    queue: list[Request] = []
    active: Request | None = None
    stops: list[Request] = []
    """Operators' stops that have no answer yet."""
    ending: Ending | None = None
    drills: list[tuple[Drill, float | None]] = []

    @property
    def generation(self) -> int:
        return self.order.launch.generation if self.order.launch else 0

    def adopt(self, plan: Plan) -> None:
        """It has made a step. Going back to an earlier plan drops those that came after it."""
        earlier = [*self.fallbacks, self.plan, plan]
        self.fallbacks = earlier[: earlier.index(plan)][-_MAX_FALLBACKS:]
        self.plan, self.target = plan, None

    def instruct(self, **changes: object) -> None:
        if any(getattr(self.order, name) != value for name, value in changes.items()):
            self.order = self.order.model_copy(update={"serial": self.order.serial + 1, **changes})

    def direct(self, **changes: object) -> None:
        old = self.order.directives
        self.instruct(directives=old.model_copy(update={"serial": old.serial + 1, **changes}))


def plan_to_resume(saved: Plan, trainer_info: TrainerInfo | None) -> Plan:
    """The saved division of work, where it fits today's job. A script's hooks check their own."""
    if trainer_info is None:
        return Plan(saved.layers, saved.micro_batches)

    def fitting(old: tuple[int, ...], default: tuple[int, ...]) -> tuple[int, ...]:
        return (
            old
            if (len(old), sum(old)) == (len(default), sum(default)) and min(old) > 0
            else default
        )

    return Plan(
        fitting(saved.layers, trainer_info.plan.layers),
        fitting(saved.micro_batches, trainer_info.plan.micro_batches),
    )


class StateKeeper:
    """Takes up the record that node 0 or a crashed controller left, and saves it as it changes."""

    def __init__(self, start: ControllerStart) -> None:
        self._start, self._path = start, start.memory_folder / _RECORD
        self._saved: tuple[object, ...] = ()
        self.state = ControllerState.model_validate_json(self._path.read_bytes())

    def save(self) -> None:
        state = self.state
        # Comparing it whole would be much of a large job's work.
        marks = (
            *(
                state.order.serial,
                state.job_state,
                state.step,
                state.operator_pinned,
                state.saved_step,
            ),
            *(len(state.queue), len(state.stops), state.active, state.ending),
        )
        if marks != self._saved:
            self._saved = marks
            with contextlib.suppress(OSError):
                write_atomically(self._path, state.model_dump_json(), durable=False)

    def run_state(self) -> RunState:
        state = self.state
        # A requeued job gets other hardware, which the old plan knows nothing of.
        requeued = state.ending and state.ending.excluded_hosts and not state.operator_pinned
        return RunState(
            run_name=self._start.run_name,
            nnodes=self._start.job.nnodes,
            plan=Plan() if requeued else state.plan,
            home=None if requeued else state.healthy_plan,
            held=state.operator_pinned,
            ended=state.job_state == JobState.ENDED,
        )


def begin_record(start: ControllerStart) -> None:
    """Call while the checkpoint folder is known to work: no controller needs it to start."""
    store, trainer_info = CheckpointStore(start.job.ckpt_dir), bundled_info(start.job)
    token = secrets.token_hex(8)
    store.write_token(token)
    earlier = RunState.load(store)
    steps = patiently(store.steps)
    manifest = next(filter(None, map(store.manifest, steps)), None)
    saved = earlier.plan if earlier else manifest.plan if manifest else Plan()
    state = ControllerState(
        # Surviving nodes compare serials, so a new supervisor must not count from 0 again.
        order=Order(serial=time.time_ns() // 1000, run_name=start.run_name, folder_token=token),
        entered_at=time.monotonic(),
        plan=plan_to_resume(saved, trainer_info),
        healthy_plan=earlier.home if earlier else None,
        operator_pinned=bool(earlier and earlier.held),
        trainer_info=trainer_info,
        saved_step=max(steps, default=0),
        reason="resume" if manifest else "start",
    )
    (start.memory_folder / _RECORD).write_text(state.model_dump_json())
