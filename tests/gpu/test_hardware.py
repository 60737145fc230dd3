"""The hardware test on a real GPU, of which one is enough."""

import subprocess
import sys

import pytest

from tests.gpu.machine import Machine, gpu_variables
from tests.harness import TINY, clean_environment

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

FULL_GPU = """
import sys, types
import torch, torch.distributed as dist
from failslow.measure.step import HardwareTest
from megatron_patches.profiling.hardware_test import run_test

dist.init_process_group("nccl", f"file://{sys.argv[1]}", rank=0, world_size=1)
drills = types.SimpleNamespace(begin_work=lambda: None, end_work=lambda paces: None)
roomy = run_test(1, HardwareTest(ranks=(0,)), drills)
assert roomy.matmul_ms > 0 and roomy.copy_ms > 0 and not roomy.skipped, roomy
# A limit on this process leaves the card to the tests that share it.
torch.cuda.empty_cache()
limit = torch.cuda.memory_reserved() + (16 << 20)
torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
full = run_test(2, HardwareTest(ranks=(0,)), drills)
assert full.copy_ms is None and "copy" in full.skipped, full
assert torch.ones(8, device="cuda").sum().item() == 8
dist.destroy_process_group()
"""


def test_a_gpu_with_no_room_skips_the_test_and_goes_on(tmp_path):
    env = clean_environment(**gpu_variables(), NCCL_SOCKET_IFNAME="lo")
    subprocess.run([sys.executable, "-c", FULL_GPU, tmp_path / "store"], env=env, check=True)


def test_a_preflight_of_three_nccl_ranks_times_every_part(tmp_path):
    machine = Machine("cuda", tmp_path)
    try:
        topology = ("--tp", 1, "--pp", 3, "--nproc-per-node", 3)
        job = machine.start(*TINY, "--preset", "cpu", "--pace-ms", 0, *topology, "--preflight")
        event = job.wait_for_event("preflight")
        assert set(event["matmul_ms"]) == set(event["copy_ms"]) == {"0", "1", "2"}
        assert (set(event["transfer_ms"]), event["skipped"]) == ({"0-1", "1-2"}, "")
        job.advance(3)
        job.stop()
    finally:
        machine.close()
