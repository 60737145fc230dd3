"""What the releases wrote still opens, and what was written against them still runs.

make_fixtures.py and make_fixtures_da457cd.py say how the fixtures were made.
"""

import importlib
import inspect
import json
import operator
import os
import re
import shutil
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from failslow.cli import main, run
from failslow.config.job import resolve
from failslow.history.run_history import read_history
from failslow.report.page import write_report
from failslow.runlog.rank_history import read_rank_history
from tests.release.pinned import FIXTURES, check_losses, pinned, unpack
from tests.stock.jobs import OWN_SCRIPT, checkout

ROOT = Path(__file__).parents[2]
INTERFACES = {"0166ac4": pinned("interface"), "da457cd": pinned("da457cd/interface")}
each_release = pytest.mark.parametrize("interface", INTERFACES.values(), ids=INTERFACES)


def resume(supervisor, tmp_path, name, beside, **options):
    """The job must go on as the release did. Returns it, still running."""
    sequel = pinned(name)
    unpack(name, tmp_path / "node")
    shutil.copy(beside, tmp_path / "node")
    job = supervisor(*sequel["arguments"], **options)
    check_losses(job, sequel)
    status = job.wait_running()
    assert {name: status[name] for name in sequel["plan"]} == sequel["plan"]
    assert {tuple(worker["layers"]) for worker in status["workers"]} == {(0,), (1, 2, 3)}
    return job


def move_layers_with_keys(job):
    job.redis.mset({"pp_num_layers_0": 3, "pp_num_layers_1": 1})
    job.redis.set("terminate_ctl", 123)
    assert job.wait_for_event("plan_applied")["layers"] == [3, 1]
    job.wait_for(lambda: job.redis.mget("terminate_ctl", "pp_offset_1") == ["None", "3"])


def test_the_bundled_trainers_checkpoint_resumes_and_its_keys_work(supervisor, tmp_path):
    job = resume(supervisor, tmp_path, "bundled", FIXTURES / "config.yaml")
    status = json.loads(job.must("status", "--json"))
    for interface in INTERFACES.values():
        assert set(interface["status"]) <= set(status)
        assert set(interface["worker"]) <= set(status["workers"][0])
        assert set(interface["redis_keys"]) <= set(job.redis.keys())
    move_layers_with_keys(job)
    job.redis.set("finished", 1)
    job.finish()

    unpack("logs", tmp_path / "old")
    lines = (tmp_path / "old/latest/events.jsonl").read_text().splitlines()
    old = {entry["event"]: set(entry) for entry in map(json.loads, lines)}
    for name in ("generation_started", "plan_applied", "checkpoint_saved", "run_finished"):
        assert old[name] <= set(job.events(name)[0])
    first_step = (tmp_path / "old/latest/steps.jsonl").read_text().partition("\n")[0]
    assert set(json.loads(first_step)) <= set(job.steps()[0])

    later = INTERFACES["da457cd"]
    assert set(later["step"]) <= set(job.steps()[0])
    for name in ("generation_started", "restart_begun", "plan_applied", "run_finished"):
        assert set(later["event_fields"][name]) <= set(job.events(name)[0])
    hosts = json.loads(CliRunner().invoke(main.main, ["hosts", str(job.logdir), "--json"]).output)
    assert set(later["hosts"]) <= set(hosts) and set(later["host"]) <= set(hosts["hosts"][0])


@pytest.mark.slow
def test_a_stock_jobs_fully_reshardable_checkpoint_resumes(supervisor, tmp_path):
    paths = filter(None, [str(checkout()), os.environ.get("PYTHONPATH")])
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    job = resume(supervisor, tmp_path, "stock", OWN_SCRIPT, env=env)
    move_layers_with_keys(job)
    job.stop()


def test_a_log_folder_opens_whole(tmp_path):
    unpack("logs", tmp_path)
    expected = pinned("logs")
    found = json.loads(CliRunner().invoke(main.main, ["analyze", str(tmp_path), "--json"]).output)
    assert (found["points"], found["notes"]) == (expected["analysis"]["points"], [])
    fields = operator.itemgetter("first_step", "last_step", "cause", "ranks", "lost_ms")
    for episode in expected["analysis"]["episodes"]:
        assert fields(episode) in map(fields, found["episodes"])
    samples = list(read_rank_history(tmp_path / "latest"))
    assert len(samples) == expected["rank_samples"]
    total_ms = sum(float(sample.ranks["compute_ms"].sum()) for sample in samples)
    assert total_ms == pytest.approx(expected["compute_ms"])

    history = read_history(tmp_path)
    assert not history.notes and history.length == found["points"]
    assert len(history.records.events) == (tmp_path / "latest/events.jsonl").read_text().count("\n")
    assert history.stretches[-1].plan.layers == (1, 3)
    page = write_report(tmp_path).read_text()
    assert "Rank 1 on host node-a was slow" in page and "killed by SIGKILL" in page


def test_a_config_means_the_same():
    job = resolve({}, {}, FIXTURES / "config.yaml", (), lambda _: 0).model_dump(mode="json")
    for section, values in pinned("config").items():
        assert {name: job[section][name] for name in values} == values


def options(command):
    found = command.get_params(click.Context(command))
    return {w: each.is_flag for each in found if isinstance(each, click.Option) for w in each.opts}


@each_release
def test_every_flag_and_command_is_still_there(interface):
    context = click.Context(main.main)
    assert interface["flags"].items() <= options(run.main).items()
    for name, expected in interface["commands"].items():
        assert expected.items() <= options(main.main.get_command(context, name)).items()


@each_release
def test_every_event_is_still_written(interface):
    files = [*ROOT.glob("megatron_patches/**/*.py"), *ROOT.glob("supervisor/**/*.py")]
    source = "".join(path.read_text() for path in files if path.parent.name != "report")
    assert set(interface["events"]) <= set(re.findall(r'"(\w+)"', source))


@pytest.mark.parametrize(
    ("function", "parameters"),
    [each for interface in INTERFACES.values() for each in interface["functions"].items()],
)
def test_a_public_function_takes_the_same_calls(function, parameters):
    module, _, path = function.partition(":")
    signature = inspect.signature(operator.attrgetter(path)(importlib.import_module(module)))
    positional = [name for name, kind, _ in parameters if kind != "KEYWORD_ONLY"]
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(**{name: 0 for name, _, _ in parameters})
    signature.bind(**{name: 0 for name, _, default in parameters if default is None})
    for name, _, default in parameters:
        assert default in (None, repr(signature.parameters[name].default))
