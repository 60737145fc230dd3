"""Ranks run the real hardware test over Gloo, with a double of a GPU's memory and clock.

Tensors are small stand-ins on the CPU. Their real sizes are charged to the double, and work moves
its clock by what an H100 would take. Prints each scenario's Timings as JSON.
"""

import json
import sys
import types
import weakref

import torch
import torch.distributed as dist

from failslow.measure.step import HardwareTest
from megatron_patches.distributed import collectives
from megatron_patches.profiling import hardware_test

GIB = 1 << 30
RANKS = 3
LAUNCH_SECONDS, WAKE_SECONDS = 20e-6, 300e-6
SCENARIOS = {
    "healthy": {},
    "slow link": {"slow_link": {1, 2}},
    "throttles": {"throttles_after": 0.4},
    "slow memory": {"memory_factor": 1.4},
    "full, with a large cache": {"free": GIB // 2, "cache": 30 * GIB},
    "cache emptied since the peak": {"free": 30 * GIB, "released": 30 * GIB},
    "allocations fail": {"fails": True},
    "no cache": {"cache": 0},
}
"""Each applies to rank 1."""


class Gpu:
    def __init__(self, free=8 * GIB, cache=4 * GIB, released=0, **faults):
        self.free, self.reserved, self.peak = free, cache, cache + released
        self.faults, self.peers = faults, set()
        self.used = self.now = self.loaded_for = 0

    def allocate(self, nbytes):
        growth = max(0, self.used + nbytes - self.reserved)
        if self.faults.get("fails") or growth > self.free:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.free, self.reserved = self.free - growth, self.reserved + growth
        self.used, self.peak = self.used + nbytes, max(self.peak, self.reserved)
        tensor = Tensor(self, nbytes)
        weakref.finalize(tensor, lambda: setattr(self, "used", self.used - nbytes))
        return tensor

    def empty_cache(self):
        self.free, self.reserved = self.free + self.reserved - self.used, self.used

    def synchronize(self):
        self.now += WAKE_SECONDS

    def mm(self, left, right, out):
        hot = self.loaded_for > self.faults.get("throttles_after", 1e9)
        seconds = 2 * (len(left) / 2) ** 1.5 / 700e12 * (1.3 if hot else 1)
        self.now, self.loaded_for = self.now + seconds, self.loaded_for + seconds

    def transfer(self, operation, tensor, peer):
        if peer not in self.peers:
            self.peers.add(peer)
            self.free -= 600 << 20
            assert self.free >= self.peak - self.reserved, "NCCL has taken the job's memory"
        slow = {dist.get_rank(), peer} == self.faults.get("slow_link")
        self.now += LAUNCH_SECONDS + len(tensor) / 370e9 * (3 if slow else 1)
        if len(tensor) == 1:
            collectives.transfer(operation, tensor.value, peer)

    def install(self):
        cuda = types.SimpleNamespace(
            mem_get_info=lambda: (self.free, 80 * GIB),
            memory_reserved=lambda: self.reserved,
            max_memory_reserved=lambda: self.peak,
            memory_allocated=lambda: self.used,
            empty_cache=self.empty_cache,
            synchronize=self.synchronize,
        )
        hardware_test.torch = types.SimpleNamespace(
            cuda=cuda,
            **{name: getattr(torch, name) for name in ("Tensor", "uint8", "float16", "float32")},
            zeros=lambda count, **_: self.allocate(count),
            empty_like=lambda tensor: self.allocate(len(tensor)),
            arange=lambda count, **_: torch.arange(count),
            outer=lambda left, right: self.allocate(2 * len(left) * len(right)),
            mm=self.mm,
        )
        hardware_test.time = types.SimpleNamespace(perf_counter=lambda: self.now)
        hardware_test.exchange_device = lambda: Tensor.device
        hardware_test.transfer = self.transfer
        hardware_test._connected = set()


class Tensor:
    device = torch.device("cuda")

    def __init__(self, gpu, nbytes):
        self._gpu, self._nbytes = gpu, nbytes
        self.value = torch.zeros(1)
        self.item = self.value.item

    def __len__(self):
        return self._nbytes

    def __getitem__(self, part):
        return Tensor(self._gpu, part.stop)

    def fill_(self, value):
        self.value.fill_(value)
        return self

    def copy_(self, source):
        self._gpu.now += 2 * len(source) / 3e12 * self._gpu.faults.get("memory_factor", 1)


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    drills = types.SimpleNamespace(begin_work=lambda: None, end_work=lambda paces: None)
    test, results = HardwareTest((0, 1, 2), ((0, 1), (0, 2), (1, 2))), {}
    for name, faults in SCENARIOS.items():
        gpu = Gpu(**faults) if rank == 1 else Gpu()
        gpu.install()
        reserved = gpu.reserved
        timings = hardware_test.run_test(1, test, drills)
        results[name] = timings.model_dump() | {"kept": gpu.reserved - reserved, "held": gpu.now}
    everyones = [None] * RANKS
    dist.all_gather_object(everyones, results)
    if rank == 0:
        print(json.dumps(everyones), flush=True)
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, start_method="fork")
