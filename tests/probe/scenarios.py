"""NCCL call sequences that the tests run in processes of their own: scenarios.py NAME."""

import ctypes
import json
import os
import struct
import sys
import threading
from ctypes import byref, c_size_t, c_void_p

from tests.probe.double_job import FLOAT32, Nccl, UniqueId

ONE = c_size_t(1)
NON_BLOCKING = struct.pack("QIIi", 20, 0, 0, 0)

# On a library without a GPU, where every communicator is NULL. Each returns the calls' results.


def failing_calls(nccl, rank):
    return [
        nccl.all_reduce(None, 3),
        nccl.ncclBcast(None, ONE, FLOAT32, 0, None, None),
        nccl.ncclSend(None, ONE, FLOAT32, 0, None, None),
        nccl.ncclRecv(None, ONE, FLOAT32, 0, None, None),
        nccl.ncclAllGather(None, None, ONE, FLOAT32, None, None),
        nccl.ncclReduceScatter(None, None, ONE, FLOAT32, 0, None, None),
        nccl.ncclReduce(None, None, ONE, FLOAT32, 0, 0, None, None),
        nccl.ncclCommDestroy(None),
        nccl.ncclCommAbort(None),
    ]


def groups(nccl, rank):
    start, end = nccl.ncclGroupStart, nccl.ncclGroupEnd
    results = [start(), start(), end(), end(), start(), nccl.all_reduce(None), end(), start()]
    other = threading.Thread(target=lambda: results.append(end()))
    other.start()
    other.join()
    return [*results, end()]


def creation(nccl, rank):
    # Rank 5 of 2 is refused before NCCL would look for a GPU or open a connection.
    return [
        nccl.ncclCommInitRank(byref(c_void_p()), 2, UniqueId(), 5),
        nccl.ncclCommSplit(None, 0, 0, byref(c_void_p()), None),
    ]


def newest_calls(nccl, rank):
    extra_arguments = {
        "AllReduce": 1, "ReduceScatter": 1, "AllGather": 0, "Broadcast": 1,
        "Reduce": 2, "AlltoAll": 0, "Gather": 1, "Scatter": 1,
    }  # fmt: skip
    return [
        getattr(nccl, f"nccl{name}Config")(None, None, ONE, FLOAT32, *[0] * extra, None, None, None)
        for name, extra in extra_arguments.items()
    ]


# On the double.


def lifetimes(nccl, rank):
    world = nccl.init("world", 4, rank)
    nccl.split(world, 0 if rank < 2 else -1)
    if rank != 1 and rank != 2:
        excluded = (ctypes.c_int * 2)(*((1, 2) if rank else (2, 1)))
        nccl.ncclCommShrink(world, excluded, 2, byref(c_void_p()), None, 0)
    reversed_order = nccl.split(world, 0, key=4 - rank)
    nccl.ncclCommAbort(reversed_order)
    nccl.ncclGroupStart()
    in_group = nccl.split(world, rank % 2)
    nccl.ncclGroupEnd()
    assert in_group.value == reversed_order.value
    nccl.all_reduce(in_group, 11)
    if rank:
        scalable = c_void_p()
        ids = byref(UniqueId.named("scalable"))
        nccl.ncclCommInitRankScalable(byref(scalable), 3, rank - 1, 1, ids, None)


def non_blocking(nccl, rank):
    world = nccl.init("world", 4, rank, NON_BLOCKING)
    first, second = nccl.split(world, rank // 2), nccl.split(world, rank % 2)
    assert first.value is None
    nccl.ncclCommGetAsyncError(world, byref(ctypes.c_int()))
    # Ranks use the two in different orders, so order cannot be what identifies them.
    for comm, count in [(first, 1), (second, 2)][:: 1 if rank else -1]:
        assert nccl.all_reduce(comm, count) == 7


def forks(nccl, rank):
    def in_child(function):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            function()
            os._exit(0)

    def worker():
        os.environ.update(RANK="5", NCCLPROBE_RING_DIR=directory)
        comm = nccl.init("alone", 1, 0)
        in_child(lambda: nccl.all_reduce(None))
        nccl.all_reduce(comm)

    directory = os.environ.pop("NCCLPROBE_RING_DIR")
    in_child(worker)


def flood(nccl, rank):
    comm = nccl.init("alone", 1, 0)
    return sorted({nccl.all_reduce(comm) for _ in range(40000)})


def lost_reports(nccl, rank):
    world = nccl.init("world", 2, rank)
    print(flush=True)
    sys.stdin.readline()
    for lose in (0, 1, 0):
        nccl.doubleLoseReports(lose)
        nccl.all_reduce(world)
    nccl.doubleSynchronize()


if __name__ == "__main__":
    scenario = globals()[sys.argv[1]]
    print(json.dumps(scenario(Nccl(os.environ["NCCL_DOUBLE_LIBRARY"]), int(os.environ["RANK"]))))
