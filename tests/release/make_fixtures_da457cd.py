"""Make fixtures/da457cd with the release that they pin. In a copy of that commit, after
`make test-setup` and scripts/compat-env.sh:

    PYTHONPATH=. unshare -Urmu .venv/bin/python PATH/TO/make_fixtures_da457cd.py [NAME...]

The namespaces give the jobs a neutral host name and folder. Never make them again with a later
commit: they stand for the files that users already have.
"""

import inspect
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import click

from failslow import api
from failslow.cli import main as commands
from failslow.cli import run
from failslow.huggingface import FailslowCallback
from failslow.storage.checkpoints import CheckpointStore
from tests.harness import Supervisor
from tests.stock import jobs

HERE = Path(__file__).resolve().parent
FIXTURES = HERE / "fixtures/da457cd"
WORK = Path("/mnt")
COMPAT = {"bin": Path(".venv-compat/bin").absolute()}
STEPS_AFTER = 6
GIVES_UP = ("--max-restarts", 0)
SCRIPT = ("--", "pretrain_script.py", *jobs.MODEL, *jobs.SAVING, "--hidden-size", 8)
DISTRIBUTED = (*jobs.PP2_DP2, *SCRIPT, "--use-distributed-optimizer")


def write(name, content):
    (FIXTURES / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def folder_with(name, file):
    (WORK / name).mkdir()
    shutil.copy(file, WORK / name)
    return WORK / name


def pin(folder, member, arguments, **options):
    """Pack the checkpoint folder, and note how the release itself goes on from it."""
    with tarfile.open(FIXTURES / f"{folder.name}.tar.xz", "w:xz") as archive:
        archive.add(folder / member, member)
    stored = sorted(path.name for path in (folder / member).glob("*_0*"))
    with Supervisor(folder, *arguments, **options) as job:
        job.wait_running()
        job.wait_for(lambda: len(job.steps()) >= STEPS_AFTER)
        status = job.status()
    start = job.events("generation_started")[0]
    sequel = {
        "arguments": list(map(str, arguments)),
        "stored": stored,
        "start": {name: start[name] for name in ("source", "step", "layers")},
        "plan": {name: status[name] for name in ("layers", "micro_batches", "held")},
        "losses": {step["step"]: step["loss"] for step in job.steps()[:STEPS_AFTER]},
    }
    write(folder.name, sequel)


def give_up(job):
    os.kill(job.worker_pid(1), signal.SIGKILL)
    job.finish(1)
    assert "goes on from the snapshot" in job.console()


def bundled_snapshot():
    """At a moved split, with the checkpoint of step 20 beside it."""
    folder = folder_with("bundled_snapshot", HERE / "fixtures/config.yaml")
    arguments = ("--config", "config.yaml", "--snapshot-interval", 2, *GIVES_UP)
    with Supervisor(folder, *arguments) as job:
        job.wait_running(step=2)
        job.must("repartition", "1,3")
        status = job.wait_running(step=26)
        keys = sorted(key for key in job.redis.keys("*") if not key.startswith("failslow:"))
        give_up(job)
    hosts = json.loads(
        subprocess.check_output(
            [Path(sys.executable).with_name("failslow"), "hosts", job.logdir, "--json"]
        )
    )
    live = {
        "redis_keys": keys,
        "status": list(status),
        "worker": list(status["workers"][0]),
        "step": list(job.steps()[0]),
        "event_fields": {event["event"]: list(event) for event in job.events()},
        "hosts": list(hosts),
        "host": list(hosts["hosts"][0]),
    }
    write("interface", interface() | live)
    pin(folder, "trainlog/checkpoints", arguments)


def stock_snapshot():
    """With no checkpoint at all."""
    folder, arguments = folder_with("stock_snapshot", jobs.OWN_SCRIPT), (*GIVES_UP, *DISTRIBUTED)
    with Supervisor(folder, *arguments, **COMPAT) as job:
        job.wait_running(step=12)
        give_up(job)
    pin(folder, "saved", arguments, **COMPAT)


def tied(name, arguments):
    """A checkpoint that loads only at the split to which the layers were moved."""
    folder = folder_with(name, jobs.OWN_SCRIPT)
    with Supervisor(folder, *arguments, **COMPAT) as job:
        job.wait_running(step=3)
        job.must("repartition", "1,3")
        job.advance(2)
        job.stop()
    pin(folder, "saved", arguments, **COMPAT)


def tied_torch_format():
    tied("tied_torch_format", ("--pp", 2, "--mitigate", "off", *SCRIPT, "--ckpt-format", "torch"))


def tied_optimizer():
    tied("tied_optimizer", DISTRIBUTED)


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def interface():
    def options(command):
        found = command.get_params(click.Context(command))
        return {w: o.is_flag for o in found if isinstance(o, click.Option) for w in o.opts}

    context = click.Context(commands.main)
    reference = Path("docs/reference.md").read_text()
    section = reference.partition("### Events")[2].partition("\n## ")[0]
    functions = {
        "failslow.api:training": api.training,
        "failslow.api:is_supervised": api.is_supervised,
        "failslow.huggingface:FailslowCallback.__init__": FailslowCallback.__init__,
    }
    for module, kind in (("api", api.Run), ("storage.checkpoints", CheckpointStore)):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                functions[f"failslow.{module}:{kind.__name__}.{name}"] = method
    return {
        "flags": options(run.main),
        "commands": {
            name: options(commands.main.get_command(context, name))
            for name in commands.main.list_commands(context)
        },
        "events": re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))),
        "functions": {name: parameters(function) for name, function in functions.items()},
    }


def main():
    history = subprocess.check_output(["git", "rev-parse", "--absolute-git-dir"], cwd=HERE)
    compare = ["git", "--git-dir", history.strip(), "--work-tree", ".", "diff", "--quiet"]
    if subprocess.run([*compare, "da457cd", "--", "supervisor", "megatron_patches"]).returncode:
        sys.exit("Run this in a copy of da457cd.")
    socket.sethostname("node-a")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", WORK], check=True)
    for make in (bundled_snapshot, stock_snapshot, tied_torch_format, tied_optimizer):
        if make.__name__ in (sys.argv[1:] or [make.__name__]):
            make()


if __name__ == "__main__":
    main()
