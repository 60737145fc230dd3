"""`failslow status`."""

import contextlib
import json
import time
from typing import Any

import click
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from failslow.bus.client import JobClient, NoJob
from failslow.cli.job_options import talks_to_job
from failslow.detect.advice import advise, describe
from failslow.protocol.status import Status, progress_line

_MAX_ROWS = 32
_WATCH_SECONDS = 1
_OUTAGE_TURNS = 5
_TIMES = {
    "compute_ms": "Computing",
    "wait_ms": "Waiting",
    "optimizer_ms": "Optimizer",
    "data_ms": "Data",
    "host_ms": "Host",
}


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--watch", is_flag=True, help="Keep it up to date until the job ends.")
@talks_to_job
def status(job: JobClient, as_json: bool, watch: bool) -> None:
    """Show progress, the ranks, and any open slowdown."""
    console, current = Console(), job.status()
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        live = None
        if watch and console.is_terminal and not as_json:
            live = stack.enter_context(Live(console=console, auto_refresh=False))
        missed = 0
        while missed < _OUTAGE_TURNS:
            if live:
                live.update(render(current), refresh=True)
            elif as_json and not missed:
                click.echo(json.dumps(current))
            elif not missed:
                console.print(render(current))
            if not watch or current["state"] == "finished":
                return
            time.sleep(_WATCH_SECONDS)
            try:
                current, missed = job.status(), 0
            except NoJob:
                missed += 1
    if missed == _OUTAGE_TURNS:
        click.echo("The job has ended.", err=True)


def render(current: dict[str, Any]) -> Group:
    job = Status.model_validate(
        {name: current[name] for name in Status.model_fields if name in current}
    )
    lines = [f"{job.state.capitalize()}, generation {job.generation}: {progress_line(job, 20)}"]
    if current.get("stale"):
        lines.append(
            "The controller does not answer, so these data are stale: the job may have moved on, "
            f"stalled or ended. Look at node 0's console, and at the disk of {job.log_folder}"
        )
    details = [f"{job.tokens_per_second:,.0f} tokens/s"] if job.tokens_per_second else []
    if job.layers:
        details.append(f"layers {_short(job.layers)}, micro-batches {_short(job.micro_batches)}")
    if job.held:
        details.append("held by an operator")
    if job.spares:
        details.append(f"{job.spares} spare(s)")
    lines += [", ".join(details)] if details else []
    notes = [f"{describe(episode)} {advise(episode)}" for episode in job.episodes]
    notes += [job.advice] if job.advice else []
    suspects = {rank for episode in job.episodes for rank in episode.ranks}
    table = _rank_table(current["workers"], suspects)
    return Group(*map(Text, lines), table, *(Text(note, style="yellow") for note in notes))


def _short(counts: tuple[int, ...]) -> str:
    return str(list(counts)) if len(counts) <= 16 else f"from {min(counts)} to {max(counts)}"


def _rank_table(workers: list[dict[str, Any]], suspects: set[int]) -> Table:
    table = Table(box=None, pad_edge=False)
    if len(workers) > _MAX_ROWS:
        table.caption = f"The {_MAX_ROWS} busiest of {len(workers)} ranks; --json has all"
        workers = sorted(
            workers, key=lambda w: (w["rank"] not in suspects, -(w.get("compute_ms") or 0))
        )
    for heading in ("Stage", "Replica", "Rank", "Node", "Layers", *_TIMES.values()):
        table.add_column(heading, justify="right")
    for worker in sorted(workers[:_MAX_ROWS], key=lambda worker: worker["rank"]):
        layers = worker["layers"]
        table.add_row(
            *(str(worker[name]) for name in ("stage", "replica", "rank", "node")),
            f"{layers[0]}-{layers[-1]}" if layers else "-",
            *("-" if worker.get(name) is None else f"{worker[name]:.0f} ms" for name in _TIMES),
            style="red" if worker["rank"] in suspects else None,
        )
    return table
