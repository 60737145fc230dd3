"""How the job stands, as `failslow status` and the progress line show it."""

import datetime

from failslow.measure.step import Episode
from failslow.protocol.message import Layout, Message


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
    layout: Layout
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
