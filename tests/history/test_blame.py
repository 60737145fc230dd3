"""Whom the report blames for a bad loss or a crash, and what it tells the reader to do."""

import re

import pytest

from failslow.history.run_history import read_history
from failslow.node.workers.failures import describe_exit
from failslow.report.charts import marks
from failslow.report.page import write_report
from tests.history.runs import MadeUpRun
from tests.report.test_page import text_of

ADVICE = "The loss of step 57 is nan again. Look at that step's data, or lower the learning rate"


def go_back_from_nan(run):
    run.start(10)
    run.steps(56, 1000)
    run.event("loss_not_finite", "Going back", step=57, ranks=[2, 3], reason="the loss is nan")
    run.step = 50
    run.start(8, "the loss is nan")
    run.steps(6, 1000)


def blamed(folder):
    return [suspect.name for suspect in read_history(folder).suspects]


def test_divergence_leads_and_blames_no_host(tmp_path):
    with MadeUpRun(tmp_path) as run:
        go_back_from_nan(run)
        run.event("loss_diverged", ADVICE, step=57, ranks=[2, 3], reason="the loss is nan")
        run.finish(1, ADVICE)
    text = text_of(write_report(tmp_path))
    assert re.search(
        "rank0 The loss diverged at step 57\\..*lower the learning rate.*Goodput", text
    )
    assert (
        "Hosts to check None: the loss diverged" in text
        and text.count("lower the learning rate") == 1
    )
    lost = read_history(tmp_path).breakdown.lost_ms
    assert lost["failures"] == pytest.approx(8000) and "restarts" not in lost


def test_the_advised_flag_is_kept_in_one_piece(tmp_path):
    with MadeUpRun(tmp_path) as run:
        go_back_from_nan(run)
        run.event("loss_diverged", "Skip <it> with --iterations-to-skip 56", step=57)
    page = write_report(tmp_path).read_text()
    assert 'Skip &lt;it&gt; with <code class="amount">--iterations-to-skip 56</code>' in page


@pytest.mark.parametrize("crashes", [False, True])
def test_a_script_that_cannot_go_back_is_still_led_by_its_divergence(tmp_path, crashes):
    with MadeUpRun(tmp_path) as run:
        run.start(10)
        run.steps(57, 1000)
        run.event("loss_diverged", ADVICE, step=57, ranks=[3], reason="the loss is inf")
        run.steps(43, 1000)
        if crashes:
            run.event("worker_failed", ranks=[3], reason="ValueError: nan")
        run.finish(int(crashes))
    assert "rank0 The loss diverged at step 57." in text_of(write_report(tmp_path))
    assert not blamed(tmp_path)
    assert marks(read_history(tmp_path))[0] == (57, "failure", "F1")


def test_a_nan_that_does_not_recur_points_at_the_hardware(tmp_path):
    with MadeUpRun(tmp_path) as run:
        go_back_from_nan(run)
        run.steps(1, 1000)
        run.event("loss_recovered", "Step 57 passed", step=57, ranks=[2, 3], hosts=["gpu-001"])
        run.event("loss_spiked", "The loss jumped", step=57, loss=9.5)
        for name in ("storage_failed", "storage_restored", "logs_stalled"):
            run.event(name, f"The message of {name}", reason="Read-only file system")
        run.finish()
    text = text_of(write_report(tmp_path))
    assert re.search(
        "Hosts to check gpu-001 ranks 2.{1,5}3 ?Possibly faulty hardware Step 57", text
    )
    assert blamed(tmp_path) == ["gpu-001"]
    assert "diverged" not in text and "partial" not in text
    assert text.count("The message of") == 3 and "The loss jumped" in text


def test_only_a_crash_that_does_not_recur_at_its_step_is_blamed_on_its_host(tmp_path):
    with MadeUpRun(tmp_path) as run:
        run.start(10)
        run.steps(10, 1000)
        run.crash(0, 10, 5)
        for _ in range(2):
            run.steps(7, 1000)
            run.crash(3, 10, 5, "IndexError: a bad sample")
        run.steps(20, 1000)
        run.finish()
    assert blamed(tmp_path) == ["gpu-000"]
    assert text_of(write_report(tmp_path)).count("so no host is blamed") == 2


def test_a_node_that_goes_silent_twice_at_one_step_is_blamed(tmp_path):
    with MadeUpRun(tmp_path) as run:
        for _ in range(2):
            run.start(10)
            run.event("worker_failed", ranks=[2, 3], nodes=[1], reason="It went silent")
    assert blamed(tmp_path) == ["gpu-001"]


@pytest.mark.parametrize(("code", "meaning"), [(16, "on another GPU"), (17, "has the verdict")])
def test_megatrons_exit_codes_are_explained_once(tmp_path, code, meaning):
    summary = describe_exit(1, code, ()).summary
    assert summary.startswith(f"exited with code {code}") and meaning in summary
    with MadeUpRun(tmp_path) as run:
        run.start(10)
        # The second is as the first release wrote it.
        for reason in (summary, f"exited with code {code}", f"exited with code {code}0"):
            run.event("worker_failed", ranks=[1], reason=reason)
    assert text_of(write_report(tmp_path)).count(meaning) == 2
