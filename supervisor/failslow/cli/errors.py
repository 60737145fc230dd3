"""Turn expected errors into a message and an exit code."""

import contextlib
import sys
from collections.abc import Iterator

import click

from failslow.errors import Refusal, UserError


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (UserError, Refusal) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, UserError) else 1)
