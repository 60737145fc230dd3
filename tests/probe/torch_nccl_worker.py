"""Each kind of call that a trainer makes, through PyTorch's own ProcessGroupNCCL, on two ranks.

Usage: torch_nccl_worker.py FOLDER eager|lazy. No kernel is needed, so it also runs over doubles.
"""

import os
import sys

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
eager = {"device_id": device} if sys.argv[2] == "eager" else {}
dist.init_process_group("nccl", f"file://{sys.argv[1]}/store", rank=rank, world_size=2, **eager)


def floats(count):
    return torch.empty(count, device=device)


group = dist.new_group([0, 1])
dist.all_reduce(floats(1))
dist.all_reduce(floats(2), group=group, async_op=True).wait()
dist.broadcast(floats(3), 0)
dist.all_gather_into_tensor(floats(8), floats(4))
dist.reduce_scatter_tensor(floats(5), floats(10))
dist.all_to_all_single(floats(6), floats(6))
with dist._coalescing_manager(group, async_ops=True) as manager:
    dist.reduce_scatter_tensor(floats(7), floats(14), group=group)
    dist.reduce_scatter_tensor(floats(8), floats(16), group=group)
manager.wait()
pair = [dist.P2POp(function, floats(9), 1 - rank) for function in (dist.isend, dist.irecv)]
for work in dist.batch_isend_irecv(pair):
    work.wait()
(dist.irecv if rank else dist.isend)(floats(10), 1 - rank).wait()
torch.cuda.synchronize()
dist.destroy_process_group()
