"""How the job stands, as `failslow status` and the progress line show it."""

import collections
import datetime
import statistics

import numpy as np

from failslow.control.steps import FinishedStep
from failslow.measure.step import RANK_ROW, Episode
from failslow.protocol.orders import Message
from failslow.topology.layout import Topology

_RECENT_STEPS = 20


class Worker(Message):
    rank: int
    node: int
    pid: int
    host: str
    stage: int
    replica: int
    layers: tuple[int, ...]
    """Those that its model really holds, from 0."""


class Status(Message):
    state: str
    generation: int
    step: int
    total_steps: int | None
    layout: Topology
    layers: tuple[int, ...]
    micro_batches: tuple[int, ...]
    placement: tuple[int, ...]
    held: bool
    loss: float | None
    step_ms: float | None
    tokens_per_second: float | None
    seconds_left: float | None
    spares: int
    episodes: tuple[Episode, ...]
    advice: str
    log_folder: str
    loss_finite: bool = True
    """JSON has no NaN, so `loss` alone cannot tell."""


class Pace:
    """The run's recent speed, and how long it paused when a plan last changed."""

    def __init__(self) -> None:
        self._recent: collections.deque[float] = collections.deque(maxlen=_RECENT_STEPS)
        self.latest: FinishedStep | None = None
        self.quickest_ms: float | None = None
        self.pause_ms = 0.0
        self.ranks: np.ndarray | None = None
        """Each rank's latest measurements. On a GPU, most steps bring no new times."""

    def add(self, step: FinishedStep) -> None:
        self.pause_ms = 0.0
        if self.latest and self.latest.measured.generation != step.measured.generation:
            gap_ms = (step.ended_at - self.latest.ended_at) * 1000
            self.pause_ms = max(0, gap_ms - (self.step_ms or 0))
        self.latest, time_ms = step, step.measured.time_ms
        self.quickest_ms = min(time_ms, self.quickest_ms or time_ms)
        if (rows := step.measured.ranks) is not None:
            rows = rows.copy()
            if self.ranks is not None and np.array_equal(rows["rank"], self.ranks["rank"]):
                for name in RANK_ROW.names or ():
                    np.copyto(rows[name], self.ranks[name], where=np.isnan(rows[name]))
            self.ranks = rows
        if step.measured.routine:
            self._recent.append(time_ms)

    @property
    def step_ms(self) -> float | None:
        return statistics.median(self._recent) if self._recent else None


def progress_line(status: Status, bar_width: int = 0) -> str:
    parts = [f"step {status.step}" + (f"/{status.total_steps}" if status.total_steps else "")]
    if bar_width and status.total_steps:
        done = bar_width * min(status.step, status.total_steps) // status.total_steps
        parts[0] = f"[{'#' * done}{'-' * (bar_width - done)}] {parts[0]}"
    if not status.loss_finite:
        parts.append("loss not finite")
    elif status.loss is not None:
        parts.append(f"loss {status.loss:.4f}")
    if status.step_ms:
        parts.append(f"{status.step_ms:.0f} ms/step")
    if status.state != "running":
        parts.append(status.state)
    elif status.seconds_left is not None:
        parts.append(f"{datetime.timedelta(seconds=round(status.seconds_left))} left")
    return ", ".join(parts)
