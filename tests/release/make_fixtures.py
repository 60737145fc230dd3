"""Make the fixtures with the release that they pin, commit 0166ac4. In a checkout of that commit:

    MEGATRON_LM_PATH=... PYTHONPATH=. unshare -Urmu .venv/bin/python PATH/TO/make_fixtures.py

The namespaces give the jobs a neutral host name and folder. Never make them again with a later
commit: they stand for the files that users already have.
"""

import inspect
import io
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
from failslow.logs.rank_history import read_rank_history

from failslow import api
from failslow.cli import main as commands
from failslow.cli import run
from failslow.config.job import resolve
from failslow.storage.checkpoints import CheckpointStore
from tests.harness import BIN, Supervisor
from tests.stock import jobs

FIXTURES = Path(__file__).resolve().with_name("fixtures")
WORK = Path("/mnt")
STEPS_AFTER = 6
STOCK = (
    *(*jobs.PP2_DP2, "--", "pretrain_script.py", *jobs.MODEL, *jobs.SAVING),
    *("--hidden-size", 8, "--use-distributed-optimizer"),
)


def write(name, content):
    (FIXTURES / name).write_text(json.dumps(content, indent=1) + "\n")


def pack(name, folder, member, *links):
    """Installation paths, which warnings and tracebacks name, are made neutral in the logs."""
    installed = {Path.cwd(): "failslow", Path(click.__file__).parents[1]: "site-packages"}
    with tarfile.open(FIXTURES / name, "w:xz") as archive:
        for path in [*sorted((folder / member).rglob("*")), *(folder / link for link in links)]:
            info = archive.gettarinfo(path, path.relative_to(folder))
            data = path.read_bytes() if info.isfile() else b""
            if path.suffix in (".log", ".jsonl", ".html"):
                for place, neutral in installed.items():
                    data = data.replace(bytes(place), f"/opt/{neutral}".encode())
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def sequel(folder, arguments, env=None):
    """How the release itself goes on from the checkpoint."""
    with Supervisor(folder, *arguments, env=env) as job:
        job.wait_running()
        job.wait_for(lambda: len(job.steps()) >= STEPS_AFTER)
        status = job.status()
        job.stop()
    return {
        "arguments": list(map(str, arguments)),
        "plan": {name: status[name] for name in ("layers", "micro_batches", "held")},
        "losses": {step["step"]: step["loss"] for step in job.steps()[:STEPS_AFTER]},
    }


def bundled():
    """One job gives the checkpoint and the log folder: it is slowed, killed and repartitioned."""
    folder, arguments = WORK / "bundled", ("--config", "config.yaml")
    folder.mkdir()
    shutil.copy(FIXTURES / "config.yaml", folder)
    with Supervisor(folder, *arguments) as job:
        job.wait_running(step=40)
        job.must("inject", "--rank", 1, "--factor", 3)
        job.wait_for_event("slowdown_detected")
        job.advance(10)
        job.must("inject", "--clear")
        job.wait_for_event("slowdown_ended")
        os.kill(job.worker_pid(0), signal.SIGKILL)
        job.wait_running(generation=2)
        job.must("repartition", "1,3")
        status = job.advance(3)
        keys = sorted(key for key in job.redis.keys("*") if not key.startswith("failslow:"))
        job.stop()
    pack("bundled.tar.xz", folder, "trainlog/checkpoints")
    pack("logs.tar.xz", job.logdir, job.run_folder.name, "latest")
    analysis = subprocess.check_output([BIN / "failslow", "analyze", job.logdir, "--json"])
    samples = list(read_rank_history(job.run_folder))
    logs = {
        "analysis": json.loads(analysis),
        "rank_samples": len(samples),
        "compute_ms": sum(float(sample.ranks["compute_ms"].sum()) for sample in samples),
    }
    write("logs.json", logs)
    write("bundled.json", sequel(folder, arguments))
    return {"redis_keys": keys, "status": list(status), "worker": list(status["workers"][0])}


def stock():
    folder = WORK / "stock"
    folder.mkdir()
    shutil.copy(jobs.OWN_SCRIPT, folder)
    env = {"PYTHONPATH": os.pathsep.join([str(jobs.checkout()), os.environ["PYTHONPATH"]])}
    with Supervisor(folder, *STOCK, env=env) as job:
        job.wait_running(step=3)
        job.must("rebalance", "6,2")
        job.must("repartition", "1,3")
        job.advance(2)
        job.stop()
    pack("stock.tar.xz", folder, "saved")
    write("stock.json", sequel(folder, STOCK, env))


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def interface():
    def options(command):
        found = [each for each in command.params if isinstance(each, click.Option)]
        return {word: option.is_flag for option in found for word in option.opts}

    context = click.Context(commands.main)
    reference = Path("docs/reference.md").read_text()
    section = reference.partition("### Events")[2].partition("\n## ")[0]
    functions = {"failslow.api:training": api.training}
    for kind in (api.Run, CheckpointStore):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name == "__init__" or not name.startswith("_"):
                functions[f"{kind.__module__}:{kind.__name__}.{name}"] = method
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
    if not subprocess.check_output(["git", "rev-parse", "HEAD"]).startswith(b"0166ac4"):
        sys.exit("Run this in a checkout of 0166ac4.")
    socket.sethostname("node-a")
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", WORK], check=True)
    job = resolve({}, {}, FIXTURES / "config.yaml", (), lambda _: 0)
    write("config.json", job.model_dump(mode="json", include={"settings", "trainer"}))
    write("interface.json", interface() | bundled())
    stock()


if __name__ == "__main__":
    main()
