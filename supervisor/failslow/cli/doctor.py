"""`failslow doctor`."""

import dataclasses
import json
import sys

import click

from failslow.node.setup_checks import run_checks
from failslow.probe.library import probe_path


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="[-- SCRIPT [ARGS...]]")
def doctor(as_json: bool, script: tuple[str, ...]) -> None:
    """Check this node. Exits 1 if a job could not run here.

    With a script, it checks the Megatron that the script will import, such as a checkout beside it.
    """
    checks = run_checks(script)
    healthy = all(check.state != "failed" for check in checks)
    if as_json:
        path = probe_path()
        listed = [dataclasses.asdict(check) for check in checks]
        click.echo(json.dumps({"ok": healthy, "probe_path": path and str(path), "checks": listed}))
    else:
        for check in checks:
            click.echo(f"{check.state:<8}{check.name:<15}{check.detail}")
    sys.exit(0 if healthy else 1)
