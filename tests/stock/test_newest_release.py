"""The newest megatron-core, whose wheel holds `megatron.training`: `make test-compat`."""

import re
import shutil
from importlib.metadata import distribution

import pytest

from tests.harness import TINY
from tests.stock.jobs import MODEL, OWN_SCRIPT, PP2_DP2, SAVING, compare, disturb, layers, pids

pytestmark = pytest.mark.compat


def test_a_pretrain_script_learns_the_same_through_every_remedy(supervisor):
    command = (*PP2_DP2, "--", OWN_SCRIPT, *MODEL, *SAVING, "--use-distributed-optimizer")
    job = supervisor(*command)
    disturb(job)
    assert list(job.folder.glob("samples-*.txt"))
    compare(job, supervisor(*command, name="undisturbed"))


def fork(tmp_path, file, old, new):
    """The script, beside a copy of Megatron in which one file is changed."""
    copy = tmp_path / "code/megatron"
    shutil.copytree(distribution("megatron-core").locate_file("megatron"), copy)
    changed, count = re.subn(old, new, (copy / file).read_text(), count=1)
    assert count
    (copy / file).write_text(changed)
    return shutil.copy(OWN_SCRIPT, copy.parent)


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        ("training/arguments.py", r"\Z", "OUR_OWN = 1\n", "its training loop differs"),
        ("core/package_info.py", r"MINOR = \d+", "MINOR = 99", "is tested on 0.16 to"),
    ],
    ids=["fork", "newer"],
)
def test_an_untested_megatron_is_hooked_and_says_so(supervisor, tmp_path, file, old, new, reason):
    job = supervisor("--pp", 2, "--mitigate", "off", "--", fork(tmp_path, file, old, new), *MODEL)
    before = pids(job)
    job.must("repartition", "1,3")
    assert layers(job) == [[0], [1, 2, 3]] and pids(job) == before
    (notice,) = job.events("megatron_untested")
    assert f"{notice['version']} in {tmp_path}/code is untested" in notice["message"]
    assert reason in notice["message"] and "is untested" in job.console()


@pytest.mark.parametrize(
    ("file", "added", "reason"),
    [
        (
            "training/training.py",
            "def train_step(model, step): ...",
            "training.train_step, which no longer takes optimizer",
        ),
        (
            "training/arguments.py",
            "_parse = parse_args\n"
            "def parse_args(*given, **named):\n"
            "    del (args := _parse(*given, **named)).ckpt_convert_format\n"
            "    return args",
            "it has no argument ckpt_convert_format",
        ),
    ],
    ids=["function", "argument"],
)
def test_a_fork_that_lacks_something_gets_no_hooks(supervisor, tmp_path, file, added, reason):
    job = supervisor("--", fork(tmp_path, file, r"\Z", f"{added}\n"), *MODEL)
    assert reason in job.wait_for_event("megatron_not_hooked")["message"]
    assert not job.events("megatron_untested")


def test_the_bundled_trainer_moves_live_and_by_a_disk_restart(supervisor, reference):
    arguments = ("--tp", 1, "--pp", 2, *TINY)
    job = supervisor(*arguments)
    job.wait_running(step=2)
    job.must("repartition", "1,3")
    assert layers(job) == [[0], [1, 2, 3]]
    job.must("repartition", "3,1", "--disk")
    assert layers(job) == [[0, 1, 2], [3]]
    job.advance(2)
    job.stop()
    sources = [event["source"] for event in job.events("generation_started")]
    assert sources == ["nothing", "live", "disk"]
    print("The largest difference in loss is", reference.check(arguments, job.losses()))
