"""Scripts on a checkout of Megatron-LM at core_v0.16.1, whose path is in MEGATRON_LM_PATH."""

import pytest

from tests.stock.jobs import MODEL, PP2_DP2, SAVING, checkout, compare, disturb

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("optimizer", [(), ("--use-distributed-optimizer",)], ids=["plain", "zero"])
def test_pretrain_gpt_learns_the_same_through_every_remedy(supervisor, tmp_path_factory, optimizer):
    cache = ("--data-cache-path", tmp_path_factory.getbasetemp() / "data-cache")
    command = (*PP2_DP2, "--", checkout() / "pretrain_gpt.py", *MODEL, *SAVING, *cache, *optimizer)
    job = supervisor(*command)
    disturb(job)
    compare(job, supervisor(*command, name="undisturbed"))
    assert not list(checkout().glob("megatron/core/datasets/*.so"))
