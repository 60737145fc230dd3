"""Ways of writing a training step, each for two steps. It prints each model's final weights."""

import contextlib
import copy
import hashlib
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class Net(torch.nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.reentrant = reentrant

    def forward(self, x):
        if self.reentrant is None:
            return self.second(self.first(x)).square().mean()
        return checkpoint(self.second, self.first(x), use_reentrant=self.reentrant).square().mean()


def plain(model, optimizer):
    model(torch.randn(2, 4)).backward()
    optimizer.step()


def accumulating(model, optimizer):
    for last in (False, False, True):
        with contextlib.nullcontext() if last else model.no_sync():
            model(torch.randn(2, 4)).backward()
    optimizer.step()


def with_closure(model, optimizer):
    def closure():
        time.sleep(0.5)
        torch.autograd.backward([model(torch.randn(2, 4))])

    optimizer.step(closure)


def sharded():
    model, mesh = Net(), init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model.first, model):
        fully_shard(part, mesh=mesh)
    return model


def zero(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=lr)


def compiled(thing):
    return torch.compile(thing, backend="aot_eager")


def train(model, step=plain, make_optimizer=torch.optim.SGD):
    optimizer = make_optimizer(model.parameters(), lr=0.1)
    for _ in range(2):
        step(model, optimizer)
        optimizer.zero_grad()
    weights = [getattr(p, "to_local", p.detach)().tolist() for p in model.parameters()]
    if dist.get_rank() == 0:
        print("weights", hashlib.sha256(repr(weights).encode()).hexdigest())


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
train(DistributedDataParallel(Net()), with_closure)
train(DistributedDataParallel(Net()), accumulating)
train(DistributedDataParallel(Net(reentrant=True)))
train(DistributedDataParallel(Net(reentrant=False), static_graph=True))
train(copy.deepcopy(DistributedDataParallel(Net(), find_unused_parameters=True)))
train(DistributedDataParallel(Net()), make_optimizer=zero)
train(compiled(DistributedDataParallel(Net())))
train(DistributedDataParallel(torch.compile(Net(), backend="aot_eager", fullgraph=True)))
train(DistributedDataParallel(Net()), compiled(plain))
train(sharded())
train(compiled(sharded()))
dist.destroy_process_group()
