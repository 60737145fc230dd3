"""What the first release wrote still opens, and what was written against it still runs.

make_fixtures.py says how the fixtures were made.
"""

import importlib
import inspect
import json
import operator
import os
import re
import shutil
import tarfile
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from failslow.cli import main, run
from failslow.config.job import resolve
from failslow.report.page import write_report
from failslow.report.story import read_story
from failslow.runlog.rank_history import read_rank_history
from tests.stock.jobs import OWN_SCRIPT, checkout

FIXTURES = Path(__file__).with_name("fixtures")
ROOT = Path(__file__).parents[2]


def pinned(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def unpack(name, folder):
    with tarfile.open(FIXTURES / f"{name}.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)


def resume(supervisor, tmp_path, name, beside, **options):
    """The job must go on as the release did. Returns it, still running."""
    sequel = pinned(name)
    unpack(name, tmp_path / "node")
    shutil.copy(beside, tmp_path / "node")
    job = supervisor(*sequel["arguments"], **options)
    losses = {int(step): loss for step, loss in sequel["losses"].items()}
    status = job.wait_running(step=max(losses))
    assert {name: status[name] for name in sequel["plan"]} == sequel["plan"]
    assert {tuple(worker["layers"]) for worker in status["workers"]} == {(0,), (1, 2, 3)}
    job.wait_for(lambda: max(losses) in job.losses())
    first = dict(list(job.losses().items())[: len(losses)])
    # Another CPU sums in another order.
    assert first == pytest.approx(losses, abs=1e-4)
    return job


def move_layers_with_keys(job):
    job.redis.mset({"pp_num_layers_0": 3, "pp_num_layers_1": 1})
    job.redis.set("terminate_ctl", 123)
    assert job.wait_for_event("plan_applied")["layers"] == [3, 1]
    job.wait_for(lambda: job.redis.mget("terminate_ctl", "pp_offset_1") == ["None", "3"])


def test_the_bundled_trainers_checkpoint_resumes_and_its_keys_work(supervisor, tmp_path):
    job = resume(supervisor, tmp_path, "bundled", FIXTURES / "config.yaml")
    interface, status = pinned("interface"), json.loads(job.must("status", "--json"))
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

    story = read_story(tmp_path)
    assert not story.notes and story.length == found["points"]
    assert len(story.records.events) == (tmp_path / "latest/events.jsonl").read_text().count("\n")
    assert story.stretches[-1].plan.layers == (1, 3)
    page = write_report(tmp_path).read_text()
    assert "Rank 1 on host node-a was slow" in page and "killed by SIGKILL" in page


def test_a_config_means_the_same():
    job = resolve({}, {}, FIXTURES / "config.yaml", (), lambda _: 0).model_dump(mode="json")
    for section, values in pinned("config").items():
        assert {name: job[section][name] for name in values} == values


def options(command):
    found = [each for each in command.params if isinstance(each, click.Option)]
    return {word: option.is_flag for option in found for word in option.opts}


def test_every_flag_and_command_is_still_there():
    interface, context = pinned("interface"), click.Context(main.main)
    assert interface["flags"].items() <= options(run.main).items()
    for name, expected in interface["commands"].items():
        assert expected.items() <= options(main.main.get_command(context, name)).items()


def test_every_event_is_still_written():
    files = [*ROOT.glob("megatron_patches/**/*.py"), *ROOT.glob("supervisor/**/*.py")]
    source = "".join(path.read_text() for path in files if path.parent.name != "report")
    assert set(pinned("interface")["events"]) <= set(re.findall(r'"(\w+)"', source))


@pytest.mark.parametrize(("function", "parameters"), pinned("interface")["functions"].items())
def test_a_public_function_takes_the_same_calls(function, parameters):
    module, _, path = function.partition(":")
    signature = inspect.signature(operator.attrgetter(path)(importlib.import_module(module)))
    positional = [name for name, kind, _ in parameters if kind != "KEYWORD_ONLY"]
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(**{name: 0 for name, _, _ in parameters})
    signature.bind(**{name: 0 for name, _, default in parameters if default is None})
    for name, _, default in parameters:
        assert default in (None, repr(signature.parameters[name].default))
