import os
import re
from pathlib import Path

import numpy as np
import pytest

from failslow.runlog.rank_history import read_rank_history
from tests.scripts.test_examples import EXAMPLES, without_supervisor

STYLES = Path(__file__).with_name("styles_script.py")


def measurements(job):
    return {sample.step: sample.ranks for sample in read_rank_history(job.run_folder)}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_style_of_step_is_measured_and_trains_as_without_hooks(supervisor, tmp_path):
    job = supervisor("--nproc-per-node", 2, "--mitigate", "off", "--", STYLES)
    job.finish(seconds=400)
    weights = re.findall(r"weights (\w+)", job.output())
    assert weights == re.findall(r"weights (\w+)", without_supervisor(tmp_path, STYLES).stdout)
    assert len(job.steps()) == 2 * len(weights) == 22
    assert "failslow:" not in job.output()
    rows = measurements(job)
    for step in range(2, 23, 2):
        for column in ("forward_ms", "backward_ms", "optimizer_ms", "wait_ms"):
            assert (rows[step][column] > 0).all(), (step, column)
    assert (rows[2]["optimizer_ms"] < 500).all(), "the closure counted as the optimizer's work"


@pytest.mark.gpu
@pytest.mark.parametrize("example", ["char_gpt.py", "fsdp_resume.py"])
def test_the_examples_are_timed_on_gpus(supervisor, tmp_path, example):
    (tmp_path / "text.txt").write_text("a slow rank holds up all its peers. " * 500)
    gpus = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    script = (EXAMPLES / example, tmp_path / "text.txt", "--steps", 60)
    job = supervisor("--device", "cuda", "--", *script, env=gpus)
    job.finish()
    assert len(job.steps()) == 60 and "failslow:" not in job.output()
    assert np.nanmin([rows["compute_ms"] for rows in measurements(job).values()]) > 0
