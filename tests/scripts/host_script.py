"""A DDP script with a hand-written get_batch. The file `slow` makes rank 1's take 50 ms longer."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

ON_GPU = torch.cuda.is_available()
DEVICE = int(os.environ["LOCAL_RANK"]) if ON_GPU else "cpu"


class Model(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.1)
        return super().forward(x)


def get_batch():
    if dist.get_rank() == 1 and Path("slow").exists():
        time.sleep(0.05)
    return torch.randn(4, 8).to(DEVICE)


if ON_GPU:
    torch.cuda.set_device(DEVICE)
dist.init_process_group("nccl" if ON_GPU else "gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(8, 8).to(DEVICE))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    loss = model(get_batch()).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
