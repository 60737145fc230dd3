"""The messages between the controller and the agents.

Both directions state how things should be or are, never what changed, so a lost message or a
restarted Redis costs nothing: the next message says it all again.
"""

from enum import IntEnum
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from failslow.measure.step import HardwareTest
from failslow.topology.layout import Plan, Topology

HEARTBEAT_SECONDS = 1.0

Phase = Literal["startup", "step", "evaluation", "save", "handover", "test"]
Remedy = Literal[
    "stop", "save", "restart", "repartition", "handover", "rebalance", "reassign", "test"
]


class Message(BaseModel):
    model_config = ConfigDict(
        frozen=True, ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants"
    )


class Stop(IntEnum):
    """How workers should stop. Ranks that are told different things take the greatest."""

    NO = 0
    HAND_OVER = 1
    SAVE = 2


class Drill(Message):
    """Slow one slot by `factor`, or cap the link between two at `megabits` a second."""

    slots: tuple[int, ...]
    factor: float = 1.0
    megabits: float = 0.0


class Directives(Message):
    """What running workers should do. They apply a serial once all of them hold it."""

    serial: int = 0
    micro_batches: tuple[int, ...] = ()
    drills: tuple[Drill, ...] = ()
    test_id: int = 0
    test: HardwareTest | None = None
    save_id: int = 0
    """Grows when a checkpoint is wanted at once."""
    sample_every_step: bool = False
    """The step time is suspect, so GPUs time every step and not one in a few."""


class Resume(Message):
    source: Literal["nothing", "memory", "disk"] = "nothing"
    step: int = 0
    generation: int = 0
    """Whose state lies in memory."""


class Launch(Message):
    generation: int
    plan: Plan
    resume: Resume
    rendezvous_addr: str
    rendezvous_port: int
    shared_checkpoints: bool


class Order(Message):
    """What every node should be doing."""

    serial: int = 0
    run_name: str = ""
    """The time in the log folders' names."""
    folder_token: str = ""
    """Also written into node 0's checkpoint folder: a node that finds it there shares it."""
    members: tuple[str, ...] = ()
    """Agent ids by node rank."""
    intent: Literal["clear", "run", "diagnose", "exit"] = "clear"
    launch: Launch | None = None
    stop: Stop = Stop.NO
    new_split: bool = False
    """The state that is put away will be loaded at another split of the layers."""
    stop_signal: int = 0
    """For scripts that can be asked to stop in no other way."""
    directives: Directives = Directives()
    keep_handover: int = 0
    """The generation whose state must stay in memory."""
    device_timing: bool = False
    dismissed: dict[str, tuple[int, str]] = {}
    """Agents that must leave, with their exit code and the reason."""
    exit_code: int = 0
    exit_reason: str = ""


class TrainerInfo(Message):
    """What the trainer says about itself once it is set up."""

    topology: Topology
    plan: Plan = Plan()
    step: int = 0
    """The step that it resumes after."""
    total_steps: int | None = None
    global_batch_size: int | None = None
    micro_batch_size: int | None = None
    refusals: dict[Remedy, str] = {}
    """The remedies that it cannot take, each with the reason."""
    resumes: bool = False
    """It goes on from its last checkpoint, and it says so when it stops or finishes."""
    skips_from: int = 1
    """What Megatron's --iterations-to-skip calls the first step."""


class Stopped(Message):
    kind: Literal["stopped"] = "stopped"
    step: int = 0
    state: Literal["nothing", "memory", "disk"] = "nothing"
    finished: bool = False
    problem: str = ""
    """Why the state is not where it was asked to be."""
    own_reason: str = ""
    """Why the trainer ended the job before its last step, though nobody had asked it to."""


class Diverged(Message):
    """A rank holds still, as its step or its state is not finite."""

    kind: Literal["diverged"] = "diverged"
    rank: int
    step: int
    reason: str
    local: bool = False
    """It arose in this rank's replica, and did not just come in with a sum over all."""


class Failure(Message):
    rank: int | None
    """None for a launcher or a preloading process."""
    time: float
    summary: str
    cause: Literal["signal", "error", "memory", "input", "state", "storage", "echo"] = "error"
    """`input` will fail again; `state` is damaged; `storage` could not be read, which proves no
    damage; `echo` follows a peer's failure."""
    log: str = ""
    lines: tuple[str, ...] = ()


class WorkerInfo(Message):
    rank: int
    pid: int
    layers: tuple[int, ...] = ()
    """The layers that its model really holds, from 0."""


class Diagnosis(Message):
    frozen: tuple[int, ...]
    """Ranks whose process has been stopped by a signal."""
    positions: tuple[tuple[int, ...], ...]


class Workers(Message):
    """One generation on one node."""

    generation: int = 0
    alive: bool = False
    """False once the workers and all their descendants are gone."""
    ranks: tuple[WorkerInfo, ...] = ()
    trainer_info: TrainerInfo | None = None
    phase: Phase = "startup"
    activity: int = 0
    """Grows with every sign of progress."""
    suspended: bool = False
    """A worker has been stopped by a signal."""
    state_bytes: int = 0
    stopped: Stopped | None = None
    """What all of this node's ranks have said."""
    secured: Stopped | None = None
    """What any has said of state that the ranks put away together."""
    handed_over: int | None = None
    """The step whose state all of this node's ranks have written to memory."""
    diverged: tuple[Diverged, ...] = ()
    exited: tuple[Failure, ...] = ()
    """A script's ranks that exited with status 0, which is a failure only if a peer needs them."""
    positions: tuple[tuple[int, ...], ...] | None = None
    """The calls that such a script's ranks have made, while they make no more."""
    failures: tuple[Failure, ...] = ()
    diagnosis: Diagnosis | None = None


class NodeStatus(Message):
    kind: Literal["status"] = "status"
    agent: str
    node: int | None
    """The node rank that it was started with; None for a spare."""
    host: str
    address: str
    master_seen_as: str
    fingerprint: dict[str, str] | None = None
    """Sent until the agent is a member."""
    arguments: tuple[str, ...] | None = None
    """The script's, with secrets hashed. Sent as long as the fingerprint."""
    order_seen: int = 0
    warm: bool = False
    """New workers could start at once."""
    cannot_warm: str = ""
    free_port: int = 0
    shares_checkpoints: bool = False
    shm_room: int = 0
    memory_room: int = 0
    handover: int = 0
    """The generation whose state it holds in memory."""
    freeing: bool = False
    """Earlier state is still being deleted from memory."""
    signal: int = 0
    leaving: bool = False
    workers: Workers = Workers()


class StepSummary(Message):
    """One node's share of one step."""

    kind: Literal["step"] = "step"
    node: int
    generation: int
    step: int
    time_ms: float
    ended_at: float
    routine: bool = True
    loss: float | None = None
    not_finite: tuple[int, ...] = ()
    """The ranks whose loss is not."""
    batch_size: int | None = None
    tokens: int | None = None
    applied: int = 0
    """The serial of the directives that the step ran under."""
    ranks: bytes = b""
    traffic: bytes = b""


class Memberships(Message):
    kind: Literal["memberships"] = "memberships"
    generation: int
    rows: tuple[tuple[int, ...], ...]


class Timings(Message):
    """One rank's part of a hardware test."""

    kind: Literal["timings"] = "timings"
    test_id: int
    rank: int
    matmul_ms: float | None
    transfers: tuple[tuple[int, int, float], ...]
    transfer_bytes: int
    copy_ms: float | None = None
    """A copy within the device's memory."""
    skipped: str = ""
    """Why part of the test was left out."""


class Notice(Message):
    """Something for the job's event log."""

    kind: Literal["notice"] = "notice"
    event: str
    message: str
    warning: bool = False
    fields: dict[str, int | float | str | tuple[int, ...]] = {}


Report = NodeStatus | StepSummary | Memberships | Timings | Notice
REPORTS: TypeAdapter[Report] = TypeAdapter(Annotated[Report, Field(discriminator="kind")])
