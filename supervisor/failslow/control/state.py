"""What the controller knows."""

from pydantic import BaseModel, ValidationError

from failslow.control.recovery.inheritance import Inheritance
from failslow.control.transitions import JobState, Progress
from failslow.protocol.capabilities import Capabilities, TrainerInfo
from failslow.protocol.orders import Directives, Drill, Order, Resume, Stop
from failslow.protocol.requests import Request
from failslow.protocol.snapshots import Holding, SnapshotId
from failslow.storage.checkpoints import CheckpointStore
from failslow.storage.files import patiently
from failslow.topology.layout import Topology
from failslow.topology.split import Plan

_MAX_FALLBACKS = 4
# One failure may well have another cause than the snapshot.
MAX_FAILED_STARTS = 2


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
    moved_generation: int = 0
    saved_step: int | None = None
    """That of the newest checkpoint. A tracker below it has been lowered."""
    new_run: bool = False
    """No workers have been started under the id that the folder names."""

    @classmethod
    def load(cls, store: CheckpointStore) -> "RunState | None":
        try:
            return cls.model_validate_json(patiently(lambda: store.read_private("state.json")))
        except (OSError, ValidationError):
            return None

    def save(self, store: CheckpointStore) -> bool:
        """False if that failed. Checkpoints carry their plan too, so it costs little."""
        try:
            store.write_private("state.json", self.model_dump_json())
        except OSError:
            return False
        return True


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


class Reconfiguration(BaseModel):
    """A request that is under way."""

    request: Request
    progress: Progress = Progress.PREPARE
    target: Plan | None = None
    """Asked for, but not yet proven by a step."""


class ControllerState(BaseModel, extra="forbid"):
    """Kept in node 0's memory folder, for a controller that takes over after a crash.

    Its times are on the host's monotonic clock.
    """

    order: Order
    job_state: JobState = JobState.GATHERING
    entered_at: float = 0
    not_before: float = 0
    plan: Plan
    """In force."""
    fallbacks: list[Plan] = []
    """The plans that led to it, for when it runs out of memory. The latest is last."""
    healthy_plan: Plan | None = None
    operator_pinned: bool = False
    """An operator chose the plan."""
    expected: TrainerInfo
    """As far as the command line tells."""
    trainer_info: TrainerInfo | None = None
    """None until it is known for sure."""
    resume: Resume = Resume()
    snapshot: Holding | None = None
    """The newest that is complete, and has not been set aside."""
    copied_snapshot: SnapshotId | None = None
    """The newest that would outlive any one node."""
    inheritance: Inheritance = Inheritance()
    passed_over: list[SnapshotId] = []
    """Snapshots from an earlier start, which this command would not have reached."""
    damaged_snapshots: list[SnapshotId] = []
    failed_starts: list[SnapshotId] = []
    """A snapshot, once for each generation that loaded it and could not make a step."""
    first_generation: int = 0
    """Of this supervisor. Older snapshots may be from another command."""
    moved_generation: int = 0
    """That of the latest live move. The workers' own still scopes their keys and their fence."""
    reason: str = "start"
    """Why the next, or the current, generation was started."""
    announced: bool = False
    stepped: bool = False
    """The current generation has made a step."""
    started_after: int = 0
    """The step before its first."""
    step: int = 0
    furthest_step: int = 0
    made_before: int = 0
    """The last step of the generation before."""
    startup_ms: float = 0
    """From the first controller's start to the first step."""
    failures_in_a_row: int = 0
    """Unplanned restarts since the job last got further than ever before."""
    first_failure: str = ""
    """The first since then."""
    suspicion: str = ""
    """A hang or a lost node, which explains the workers' deaths that follow."""
    divergence: Divergence | None = None
    rollbacks: list[int] = []
    """The step of the last good state, once for each time that the job went back to it."""
    replayed: list[int] = []
    """Checkpoints that the job went back to, as later states kept giving a bad step."""
    replay_from: int | None = None
    """The next generation does so."""
    tried_final_save: bool = False
    """Workers were started only to save a hand-over, and none has made a step since."""
    clear_at: float | None = None
    """The workers have nothing more to do, and are killed then if they have not all said so."""
    saved_step: int = 0
    """That of the newest checkpoint that is known to have been whole."""
    checkpoints: list[int] = []
    """The steps of the newest few, as last seen."""
    checkpoints_gone: bool = False
    """They were deleted, and nothing has been saved since."""
    saved_in_parts: int = 0
    """That of a checkpoint of which each node has written its own part."""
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
    reconfiguration: Reconfiguration | None = None
    stops: list[Request] = []
    """Operators' stops that have no answer yet."""
    ending: Ending | None = None
    drills: list[tuple[Drill, float | None]] = []

    @property
    def generation(self) -> int:
        return self.order.launch.generation if self.order.launch else 0

    @property
    def capabilities(self) -> Capabilities:
        return (self.trainer_info or self.expected).capabilities

    @property
    def topology(self) -> Topology:
        return (self.order.launch or self.expected).topology

    @property
    def announced_generation(self) -> int:
        return max(self.generation, self.moved_generation)

    @property
    def secured_step(self) -> int:
        """That of the state which workers last put away on purpose."""
        return self.resume.step if self.resume.source == "memory" else self.saved_step

    @property
    def running_plan(self) -> Plan:
        """That which the workers were started with, and so the one that has their slots."""
        return self.order.launch.plan if self.order.launch else self.plan

    @property
    def last_good_step(self) -> int:
        """That which the job would start from if its workers died now."""
        return max(self.secured_step, self.snapshot.snapshot.step if self.snapshot else 0)

    @property
    def snapshots_set_aside(self) -> set[SnapshotId]:
        starts = self.failed_starts
        failed = {each for each in starts if starts.count(each) >= MAX_FAILED_STARTS}
        return failed.union(self.damaged_snapshots, self.passed_over)

    def outdates(self, saved_step: int, snapshot_step: int) -> bool:
        """Whether the next start takes the checkpoint, and not the snapshot."""
        # Of one step, the checkpoint can take more of a changed command, or was asked for.
        wins_ties = not self.generation or self.order.stop == Stop.SAVE
        return saved_step > snapshot_step or (wins_ties and 0 < saved_step == snapshot_step)

    @property
    def can_refuse_ending(self) -> bool:
        """Somebody has asked for it, and the job could go on."""
        return bool(self.ending and not self.ending.signal and not self.tried_final_save)

    @property
    def moving(self) -> bool:
        """A live move has been ordered, and has neither made a step nor been given up."""
        move = self.order.directives.move
        return bool(move and self.active and move.generation > self.moved_generation)

    @property
    def active(self) -> Request | None:
        return self.reconfiguration.request if self.reconfiguration else None

    @property
    def target(self) -> Plan | None:
        return self.reconfiguration.target if self.reconfiguration else None

    def marks(self) -> tuple[object, ...]:
        """They change whenever a successor would need to know. Comparing it whole is slow."""
        under_way = self.reconfiguration and (self.active, self.reconfiguration.progress)
        steps = (self.step, self.saved_step)
        requests = (tuple(self.queue), len(self.stops), under_way, self.ending)
        return (self.order.serial, self.job_state, self.operator_pinned, steps, requests)

    def run_state(self, nnodes: int) -> RunState:
        # A requeued job gets other hardware, which the old plan knows nothing of.
        requeued = self.ending and self.ending.excluded_hosts and not self.operator_pinned
        # A lowered tracker must still show as one until a step has been made from it.
        known = 0 if self.furthest_step else self.inheritance.saved_step
        return RunState(
            run_name=self.order.run_name,
            nnodes=nnodes,
            plan=Plan() if requeued else self.plan,
            home=None if requeued else self.healthy_plan,
            held=self.operator_pinned,
            ended=self.job_state == JobState.ENDED,
            moved_generation=self.moved_generation,
            saved_step=max(self.saved_step, known),
            new_run=self.inheritance.new_run,
        )

    def adopt(self, plan: Plan) -> None:
        """It has made a step. Going back to an earlier plan drops those that came after it."""
        earlier = [*self.fallbacks, self.plan, plan]
        self.fallbacks = earlier[: earlier.index(plan)][-_MAX_FALLBACKS:]
        self.plan = plan

    def instruct(self, **changes: object) -> None:
        """Change the order. Raises ValidationError for a value that no order can have."""
        order = self.order
        if any(getattr(order, name) != value for name, value in changes.items()):
            self.order = Order.model_validate(vars(order) | changes | {"serial": order.serial + 1})

    def direct(self, **changes: object) -> None:
        old = self.order.directives
        fields = vars(old) | changes | {"serial": old.serial + 1}
        self.instruct(directives=Directives.model_validate(fields))
