"""The newest megatron-core, whose wheel holds `megatron.training`: `make test-compat`."""

import pytest

from tests.harness import TINY
from tests.stock.jobs import MODEL, OWN_SCRIPT, PP2_DP2, SAVING, compare, disturb, layers

pytestmark = pytest.mark.compat


def test_a_pretrain_script_learns_the_same_through_every_remedy(supervisor):
    command = (*PP2_DP2, "--", OWN_SCRIPT, *MODEL, *SAVING, "--use-distributed-optimizer")
    job = supervisor(*command)
    disturb(job)
    assert list(job.folder.glob("samples-*.txt"))
    compare(job, supervisor(*command, name="undisturbed"))


def test_the_bundled_trainer_restarts_in_memory_and_on_disk(supervisor, reference):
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
    assert sources == ["nothing", "memory", "disk"]
    print("The largest difference in loss is", reference.check(arguments, job.losses()))
