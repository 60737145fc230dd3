"""Scenarios for real GPUs: gpu_worker.py FOLDER NAME."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from failslow.measure.step import Clock
from failslow.probe.monitor import CallMonitor
from tests.probe.rings import wait_until


def sums(rank, monitor):
    monitor.set_device_timing(True)
    values = torch.arange(1024.0, device="cuda")
    for _ in range(20):
        dist.all_reduce(values)
    assert torch.equal(values.cpu(), torch.arange(1024.0))


def graph(rank, monitor):
    values = torch.zeros(1024, device="cuda")
    dist.all_reduce(values)
    torch.cuda.synchronize()
    monitor.set_device_timing(True)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured, capture_error_mode="thread_local"):
        values += 1
        dist.all_reduce(values)
    for _ in range(3):
        captured.replay()
    assert values[0].item() == 3


def late(rank, monitor):
    values = torch.zeros(1 << 18, device="cuda")
    dist.all_reduce(values)
    torch.cuda.synchronize()
    monitor.set_device_timing(True)
    for _ in range(10):
        if rank == 1:
            torch.cuda._sleep(50_000_000)
        dist.all_reduce(values)
    torch.cuda.synchronize()

    def reported():
        mine = (p for p in monitor.positions() if p.rank == rank and p.clock == Clock.DEVICE)
        return any(position.finished == 10 for position in mine)

    wait_until(reported)


if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    store = f"file://{sys.argv[1]}/store"
    dist.init_process_group("nccl", store, rank=rank, world_size=world_size, device_id=device)
    globals()[sys.argv[2]](rank, CallMonitor(Path(sys.argv[1])))
    dist.destroy_process_group()
