"""A DDP script whose GPU and collectives are the asynchronous NCCL double's.

PyTorch's modules, autograd, DDP, optimizer and torch.distributed functions are real, and so are
failslow's hooks. Its tensors hold nothing of interest: each layer puts its time on the double's
stream. It needs `native.double_env(folder)`, and this repository on PYTHONPATH.
"""

import argparse
import ctypes
import itertools
import os

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.probe import cuda_double
from tests.probe.double_job import ACTIVATIONS, BFLOAT16, GRADIENTS, Nccl

LAYERS, LAYER_MS = 4, 12.5
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
nccl = Nccl(os.environ["NCCL_DOUBLE_LIBRARY"])
world = nccl.init(f"world {os.environ['MASTER_PORT']}", world_size, rank)


class Stream:
    device = 0

    def __init__(self):
        self._cells = []

    def stamp(self):
        cell = ctypes.c_int64(-1)
        self._cells.append(cell)
        nccl.doubleRecord(ctypes.byref(cell))
        return lambda: cell.value / 1e6 if cell.value >= 0 else None


class Work(dist.Work):
    """The double has one stream, so an asynchronous collective runs where it is waited for."""


def run_collective(*_):
    assert nccl.all_reduce(world, ACTIVATIONS, BFLOAT16) == 0


def issue(group, *args):
    """As ProcessGroupNCCL does, it puts a synchronous call on the caller's stream."""
    return Work() if args[-1].asyncOp else run_collective()


def use_double():
    cuda_double.install(Stream())
    torch.Tensor.is_cuda = True
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    dist.Work.wait = run_collective
    for name in ("allreduce", "alltoall_base", "all_to_all_single", "all_gather_single"):
        setattr(dist.ProcessGroup, name, issue)
    dist.ProcessGroup._allgather_base = issue


def reduce_gradients(_, bucket):
    """DDP waits for this in C++, where no hook of torch.distributed sees it."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: nccl.all_reduce(world, GRADIENTS))
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def run_layer(index, forward):
    data = torch.zeros(world_size)
    if args.parallel == "gather" and forward:
        dist.all_gather_into_tensor(data, data[:1], async_op=True).wait()
    if args.parallel == "ep":
        dist.all_to_all_single(data, data)
    nccl.doubleCompute(round(LAYER_MS * 1000 * (args.slow_gpu if faulty else 1)))
    if args.parallel == "ep":
        # The dispatcher brings the experts' token counts to the host.
        nccl.doubleSynchronize()
        dist.all_to_all_single(data, data)
    elif args.parallel == "tp" and forward:
        dist.all_reduce(data)
    elif args.parallel == "tp":
        dist.all_reduce(data, async_op=True).wait()
    elif args.parallel == "fp8" and index == (LAYERS - 1 if forward else 0):
        dist.all_reduce(data, op=dist.ReduceOp.MAX)


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(context, x, index):
        context.index = index
        run_layer(index, forward=True)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        run_layer(context.index, forward=False)
        return gradient, None


class Model(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        for index in range(LAYERS):
            x = Layer.apply(x, index)
        return x.sum()


def get_batch():
    if faulty:
        nccl.doubleHostWork(args.host_ms * 1000)
    return torch.zeros(2)


parser = argparse.ArgumentParser(description=__doc__)
add = parser.add_argument
add("--parallel", choices=["dp", "tp", "ep", "fp8", "gather"], default="dp")
add("--faulty", type=int, help="the rank with the fault")
add("--from-step", type=int, default=1)
add("--slow-gpu", type=float, default=1)
add("--host-ms", type=int, default=0)
add("--keep-waits", action="store_true", help="turn failslow's removal of waits off")
args = parser.parse_args()

use_double()
if args.keep_waits:
    from megatron_patches.profiling.stream_waits import StreamWaits

    StreamWaits.watch = lambda self: None
model = torch.nn.parallel.DistributedDataParallel(Model(2, 2), init_sync=False)
model.register_comm_hook(None, reduce_gradients)
# Agreeing on a new order of buckets would need real data to cross.
type(model.reducer)._rebuild_buckets = lambda self: False
optimizer = torch.optim.SGD(model.parameters(), lr=0, foreach=False)
for step in itertools.count(1):
    faulty = rank == args.faulty and step >= args.from_step
    model(get_batch()).backward()
    optimizer.step()
    # As reading the loss does.
    nccl.doubleSynchronize()
