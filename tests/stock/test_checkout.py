"""Scripts on a checkout of Megatron-LM at core_v0.16.1, whose path is in MEGATRON_LM_PATH."""

import pytest

from tests.stock.jobs import MODEL, PP2_DP2, SAVING, checkout, compare, disturb, layers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("optimizer", [(), ("--use-distributed-optimizer",)], ids=["plain", "zero"])
def test_pretrain_gpt_learns_the_same_through_every_remedy(supervisor, tmp_path_factory, optimizer):
    cache = ("--data-cache-path", tmp_path_factory.getbasetemp() / "data-cache")
    command = (*PP2_DP2, "--", checkout() / "pretrain_gpt.py", *MODEL, *SAVING, *cache, *optimizer)
    job = supervisor(*command)
    disturb(job)
    compare(job, supervisor(*command, name="undisturbed"))
    assert not list(checkout().glob("megatron/core/datasets/*.so"))


def test_pretrain_gpt_takes_its_layout_from_the_supervisor(supervisor, tmp_path_factory):
    cache = ("--data-cache-path", tmp_path_factory.getbasetemp() / "data-cache")
    script = (checkout() / "pretrain_gpt.py", *MODEL, *SAVING, *cache)
    command = ("--tp", 2, "--pp", 2, "--mitigate", "off", "--", *script)
    job = supervisor(*command)
    job.wait_running(step=2)
    job.must("repartition", "1,3")
    assert layers(job) == [[0]] * 2 + [[1, 2, 3]] * 2
    job.advance(8)
    job.stop()
    compare(job, supervisor(*command, name="undisturbed"))


def test_pretrain_gpt_heals_itself(supervisor, tmp_path_factory):
    cache = ("--data-cache-path", tmp_path_factory.getbasetemp() / "data-cache")
    script = ("--", checkout() / "pretrain_gpt.py", *MODEL, *SAVING, *cache)
    job = supervisor("--nproc-per-node", 2, "--mitigate", "auto", "--allow-inject", *script)
    job.wait_running(step=25)
    job.must("inject", "--rank", 1, "--factor", 5, "--seconds", 0)
    job.wait_for(lambda: job.status()["micro_batches"][1] < 4, "fewer micro-batches for rank 1")
    job.must("inject", "--clear")
    job.wait_for(lambda: job.status()["micro_batches"] == [4, 4], "the healthy plan")
    job.stop()
    undisturbed = ("--nproc-per-node", 2, "--mitigate", "off", *script)
    compare(job, supervisor(*undisturbed, name="undisturbed"), tolerance=1e-4)
