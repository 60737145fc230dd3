"""A trainer with no hooks that makes Megatron's NCCL calls on the asynchronous double.

It is an ordinary script: RANK and WORLD_SIZE come from the environment, with
`native.double_env(folder)`. It needs only the standard library. A healthy step takes about
4 × --compute-ms for each pipeline stage.
"""

import argparse
import ctypes
import hashlib
import os
import sys
import time
from ctypes import byref, c_size_t, c_void_p

FLOAT32, BFLOAT16 = 7, 9
ACTIVATIONS, GRADIENTS = 1 << 20, 1 << 22
MICRO_BATCHES = 2


class UniqueId(ctypes.Structure):
    _fields_ = [("words", ctypes.c_uint64 * 16)]

    @classmethod
    def named(cls, name):
        return cls.from_buffer_copy(hashlib.shake_128(name.encode()).digest(128))


class Nccl:
    """Loads NCCL with local scope and calls it by global name, so a preloaded probe comes first."""

    def __init__(self, path):
        self._library, self._everything = ctypes.CDLL(path, os.RTLD_LOCAL), ctypes.CDLL(None)

    def __getattr__(self, name):
        return getattr(self._everything, name, None) or getattr(self._library, name)

    def init(self, name, size, rank, config=None):
        comm = c_void_p()
        result = self.ncclCommInitRankConfig(byref(comm), size, UniqueId.named(name), rank, config)
        assert result in (0, 7)
        return comm

    def split(self, parent, color, key=0):
        comm = c_void_p()
        assert self.ncclCommSplit(parent, color, key, byref(comm), None) in (0, 7)
        return comm

    def all_reduce(self, comm, count=1, datatype=FLOAT32):
        return self.ncclAllReduce(None, None, c_size_t(count), datatype, 0, comm, None)

    def transfer(self, function, comm, peer):
        self.ncclGroupStart()
        assert function(None, c_size_t(ACTIVATIONS), BFLOAT16, peer, comm, None) == 0
        assert self.ncclGroupEnd() == 0


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tp", type=int, default=1)
    add("--pp", type=int, default=1)
    add("--steps", type=int, default=20)
    add("--compute-ms", type=float, default=5, help="one micro-batch's forward or backward pass")
    add("--from-step", type=int, default=1, help="the first step with the fault")
    add("--late", type=int, nargs=2, metavar=("RANK", "FACTOR"), help="a slow GPU")
    add("--slow-link", type=int, nargs=3, metavar=("RANK", "RANK", "FACTOR"))
    add("--stuck", type=int, metavar="RANK", help="its GPU stops, and its host goes on")
    add("--hang", type=int, metavar="RANK", help="its host stops")
    add("--lockstep", action="store_true", help="before each step, print a line and read one")
    return parser.parse_known_args()[0]


def main():
    args = parse()
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dp = world_size // (args.tp * args.pp)
    shard, replica, stage = rank % args.tp, rank // args.tp % dp, rank // (args.tp * dp)
    nccl = Nccl(os.environ["NCCL_DOUBLE_LIBRARY"])
    # Each generation has its own port, so a restarted job does not meet the old one's remains.
    job = os.environ.get("MASTER_PORT", "")
    world = nccl.init(f"world {job}", world_size, rank)
    tensor = nccl.split(world, rank // args.tp) if args.tp > 1 else None
    pipeline = nccl.split(world, replica * args.tp + shard) if args.pp > 1 else None
    data = nccl.init(f"dp {stage} {shard} {job}", dp, replica) if dp > 1 else None
    nccl.ncclBcast(None, c_size_t(100), FLOAT32, 0, world, None)
    nccl.all_reduce(world)

    def run_pass(source, target, compute_ms):
        if 0 <= source < args.pp:
            nccl.transfer(nccl.ncclRecv, pipeline, source)
        nccl.doubleCompute(round(compute_ms * 1000))
        if tensor:
            nccl.all_reduce(tensor, ACTIVATIONS, BFLOAT16)
        if 0 <= target < args.pp:
            nccl.transfer(nccl.ncclSend, pipeline, target)

    compute_ms = args.compute_ms
    for step in range(1, args.steps + 1):
        if args.lockstep:
            print(step, flush=True)
            sys.stdin.readline()
        if step == args.from_step:
            if args.late and args.late[0] == rank:
                compute_ms *= args.late[1]
            if args.slow_link:
                nccl.doubleSlowLink(*args.slow_link)
            if args.stuck == rank:
                nccl.doubleGetStuck()
            while args.hang == rank:
                time.sleep(1)
        for _ in range(MICRO_BATCHES):
            run_pass(stage - 1, stage + 1, compute_ms)
            run_pass(stage + 1, stage - 1, compute_ms)
        if data:
            nccl.all_reduce(data, GRADIENTS)
        nccl.all_reduce(world)
        nccl.doubleSynchronize()
    for comm in filter(None, (tensor, pipeline, data, world)):
        assert nccl.ncclCommDestroy(comm) == 0


if __name__ == "__main__":
    main()
