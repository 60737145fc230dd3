"""A script's rank that exits with status 0 while another goes on."""

import textwrap
from pathlib import Path

import pytest

from tests.probe import native

SCRIPT = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(10):
    if step == 5 and sys.argv[1] != "exports":
        if dist.get_rank() == 1:
            sys.exit(0)
        time.sleep(3600 if sys.argv[1] == "blocks" else 0)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
time.sleep(0 if dist.get_rank() else 13)
"""
slow = pytest.mark.slow


@pytest.fixture
def start(supervisor, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda peer, *flags: supervisor(
        "--nproc-per-node", 2, *flags, "--", tmp_path / "train.py", peer
    )


def assert_rank_1_is_blamed(job):
    job.finish(1)
    assert [event["ranks"] for event in job.events("worker_failed")] == [[1]]
    assert "Rank 1 failed: exited with status 0" in job.console().splitlines()[-1]


def test_it_is_blamed_for_its_peers_error(start):
    assert_rank_1_is_blamed(start("notices"))


@slow
def test_it_is_blamed_for_its_peers_hang(start):
    assert_rank_1_is_blamed(start("blocks", "--hang-timeout", 15))


@slow
def test_it_is_named_in_the_warning_where_nothing_is_killed(start):
    job = start("blocks")
    assert job.wait_for_event("hang_suspected")["ranks"] == [1]


@slow
def test_it_is_blamed_as_soon_as_a_peer_waits_for_it_on_nccl(supervisor, tmp_path):
    script = tmp_path / "leaves.py"
    script.write_text(
        f"import sys, os, time; sys.path.insert(0, {str(Path(native.__file__).parent)!r})\n"
        "import double_job\n"
        "time.sleep = lambda _: os._exit(0)\n"
        "double_job.main()\n"
    )
    arguments = (script, "--hang", 1, "--from-step", 5)
    job = supervisor("--nproc-per-node", 2, "--", *arguments, env=native.double_env(tmp_path))
    assert_rank_1_is_blamed(job)


@slow
def test_finishing_while_a_peer_exports_fails_nothing(start):
    job = start("exports")
    job.finish()
    assert not job.events("worker_failed")


@slow
def test_a_rank_that_only_hangs_is_named_in_the_warning(supervisor, tmp_path):
    script = SCRIPT.replace("sys.exit(0)", "time.sleep(3600)")
    (tmp_path / "hangs.py").write_text(script)
    job = supervisor("--nproc-per-node", 2, "--", tmp_path / "hangs.py", "waits")
    assert job.wait_for_event("hang_suspected")["ranks"] == [1]


@slow
def test_leaving_the_training_block_alone_is_blamed_too(supervisor, tmp_path):
    opening, loop = SCRIPT.split("for step")
    block = textwrap.indent(f"for step{loop}".rpartition("time.sleep")[0], "    ")
    (tmp_path / "block.py").write_text(
        f"{opening}from failslow import api\nwith api.training(total_steps=10) as run:\n"
        f"{block}        run.end_step()\n"
    )
    flags = ("--nproc-per-node", 2, "--hang-timeout", 15)
    job = supervisor(*flags, "--", tmp_path / "block.py", "waits")
    job.finish(1)
    assert "Rank 1 failed: left its training loop at step 5" in job.console().splitlines()[-1]
