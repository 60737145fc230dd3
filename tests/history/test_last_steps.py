"""The steps that a failed run never put away are no goodput."""

import json

import pytest

from failslow.history.run_history import read_history
from tests.history.runs import MadeUpRun


@pytest.mark.parametrize(
    ("end", "useful_seconds"), [("gives up", 40), ("still runs", 100), ("is preempted", 100)]
)
def test_a_run_with_a_good_state_at_step_40_of_100_that(tmp_path, end, useful_seconds):
    with MadeUpRun(tmp_path) as run:
        run.start(1)
        run.steps(100, 1000)
        if end == "is preempted":
            run.finish(143)
        else:
            run.event("worker_failed", ranks=[1], reason="CUDA error")
        if end == "gives up":
            run.finish(1)
    path = run.folder / "steps.jsonl"
    steps = [json.loads(line) for line in path.read_text().splitlines()]
    steps[40]["last_good_step"] = 40
    path.write_text("".join(f"{json.dumps(step)}\n" for step in steps))
    breakdown = read_history(tmp_path).breakdown
    assert breakdown.useful_ms == pytest.approx(1000 * useful_seconds)
    assert breakdown.lost_ms.get("undone", 0) == pytest.approx(1000 * (100 - useful_seconds))
