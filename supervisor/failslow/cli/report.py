"""`failslow report`: write one HTML page about a run."""

from pathlib import Path

import click


@click.command()
@click.argument("path")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where to write. Default: report.html in the run's folder; for a log, in this one.",
)
def report(path: str, output: Path | None) -> None:
    """Write a run's report as one HTML page that works offline.

    PATH is the log folder of a running, finished or killed job, or anything else that
    `failslow analyze` reads.
    """
    from failslow.report.page import write_report

    click.echo(f"The report is in {write_report(path, output)}")
