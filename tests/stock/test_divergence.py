"""The stock pretrain_gpt.py, with a step whose loss is not finite."""

import os
from pathlib import Path

import pytest

from failslow.storage.checkpoints import CheckpointStore
from tests.harness import NO_SNAPSHOTS
from tests.stock.jobs import MODEL, checkout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SAVES = ("--save", "saved", "--save-interval", 5, "--save-retain-interval", 100)


@pytest.fixture
def start(supervisor, tmp_path_factory):
    paths = os.pathsep.join(filter(None, [str(checkout()), os.environ.get("PYTHONPATH")]))
    cache = ("--data-cache-path", tmp_path_factory.getbasetemp() / "data-cache")
    script = (Path(__file__).with_name("nan_at_step.py"), *MODEL, *cache)
    flags = ("--pp", 2, "--max-restarts", 2, "--on-success", "touch merged", "--mitigate", "off")
    return lambda *more, name="node", saves=SAVES, **env: supervisor(
        *flags,
        *NO_SNAPSHOTS,
        "--",
        *script,
        *saves,
        "--train-iters",
        11,
        *more,
        env={"PYTHONPATH": paths, **env},
        name=name,
    )


@pytest.mark.parametrize(
    ("checks", "kept"),
    [
        ((), [6, 5]),
        (("--rerun-mode", "disabled"), [5]),
        (("--no-check-for-nan-in-loss-and-grad", "--clip-grad", 0), [5]),
    ],
    ids=["rerun", "raise", "unchecked"],
)
def test_a_nan_that_recurs_ends_the_job_with_its_good_checkpoints(start, checks, kept):
    job = start(*checks, NAN_STEP="7")
    job.finish(1)
    assert [(e["step"], e["ranks"]) for e in job.events("loss_diverged")] == [(7, [0, 1])]
    # This release counts the steps to skip from 0.
    assert "--iterations-to-skip 6" in job.console().splitlines()[-1]
    # The weights that Megatron saves with its verdict are suspect, so step 5 is tried too.
    assert [event["step"] for event in job.events("generation_started")] == [0, *kept]
    assert not (job.folder / "merged").exists()
    assert max(step["step"] for step in job.steps()) == 6
    assert CheckpointStore(job.folder / "saved").steps() == kept

    if not checks:
        advised = start("--iterations-to-skip", 6, NAN_STEP="7")
        advised.finish()
        assert all(loss < 10 for loss in advised.losses().values())


def test_a_nan_that_passes_leaves_the_undisturbed_run(start):
    job, undisturbed = start(NAN_STEP="7", NAN_ONCE="1"), start(NAN_STEP="0", name="undisturbed")
    job.finish()
    undisturbed.finish()
    assert [event["step"] for event in job.events("loss_recovered")] == [7]
    assert "exit code 16" in job.events("loss_not_finite")[0]["reason"]
    assert job.losses() == pytest.approx(undisturbed.losses(), abs=1e-6)


def test_a_job_that_saves_nowhere_gets_the_event(start):
    job = start(saves=(), NAN_STEP="3")
    job.finish(1)
    assert [event["step"] for event in job.events("loss_diverged")] == [3]
