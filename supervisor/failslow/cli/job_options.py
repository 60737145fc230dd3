"""How a command finds the job that it talks to."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from failslow.bus.client import JobClient
from failslow.config.settings import Settings


def talks_to_job(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --logdir and --redis, and passes the command a JobClient first."""

    @click.option(
        "--logdir",
        type=Path,
        default=Settings().logdir,
        envvar="FAILSLOW_LOGDIR",
        metavar="DIR",
        help="The job's log folder.",
        show_default=True,
    )
    @click.option("--redis", metavar="HOST:PORT", help="The job's Redis, in place of --logdir.")
    @functools.wraps(command)
    def with_client(logdir: Path, redis: str | None, **arguments: Any) -> None:
        command(JobClient(logdir, redis), **arguments)

    return with_client
