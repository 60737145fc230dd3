"""Two threads of one Gloo group corrupt the heap, but too seldom for a test to wait for it."""

import json
import subprocess
import sys

import pytest

from tests.harness import clean_environment

SCRIPT = """
import json
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_patches.emulation.cpu import redirect_cuda

redirect_cuda()
dist.init_process_group(
    "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=70)
)
groups = [dist.group.WORLD, dist.new_group([0], timeout=timedelta(seconds=80))]
found = []
for group in groups:
    gathered = [torch.zeros(1) for _ in range(4)]
    works = [group.allgather_into_tensor_coalesced([each], [torch.ones(1)]) for each in gathered]
    assert all(work.wait() for work in works) and sum(gathered) == 4
    options = group._get_backend(torch.device("cpu")).options
    found.append([options._threads, len(options._devices), options._timeout.seconds])
print(json.dumps(found))
"""


@pytest.mark.parametrize(("interfaces", "devices"), [("", 1), ("lo,lo", 2)])
def test_an_emulated_group_has_one_thread_and_keeps_its_other_options(interfaces, devices):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        env=clean_environment(GLOO_SOCKET_IFNAME=interfaces),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [[1, devices, 70], [1, devices, 80]]
