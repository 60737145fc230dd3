"""Scenarios for test_gloo.py. One process imports torch, then forks the ranks, as the agent does.

Usage: gloo_worker.py FOLDER. Each scenario leaves its rings and its ranks' results in a subfolder.
"""

import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from failslow.probe.monitor import CallMonitor
from megatron_patches.distributed.collectives import unrecorded
from megatron_patches.profiling import gloo_probe
from tests.probe.rings import wait_until

LATE_S = 0.3


def every_operation(rank, folder):
    one = torch.ones(4)
    dist.all_reduce(one)
    dist.broadcast(torch.ones(5), 0)
    dist.all_gather([torch.empty(6), torch.empty(6)], torch.ones(6))
    dist.all_gather_into_tensor(torch.empty(14), torch.ones(7))
    dist.reduce_scatter_tensor(torch.empty(8), torch.ones(16))
    dist.all_to_all_single(torch.empty(10), torch.ones(10))
    dist.reduce(torch.ones(11), 0)
    dist.gather(torch.ones(12), [torch.empty(12), torch.empty(12)] if rank == 0 else None)
    dist.scatter(torch.empty(13), [torch.ones(13), torch.ones(13)] if rank == 0 else None)
    dist.barrier()
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(2))
    manager.wait()
    if rank == 0:
        dist.send(torch.ones(3), 1)
        dist.send(torch.ones(9), 1)
    else:
        dist.recv(torch.empty(3), 0)
        dist.recv(torch.empty(9))
    return one.tolist()


def late_peer(rank, folder):
    dist.barrier()
    if rank == 1:
        wait_until(lambda: _rank_0_is_in_call(folder, 2))
        time.sleep(LATE_S)
    before = gloo_probe.blocked_ns()
    work = dist.all_reduce(torch.ones(1000), async_op=True)
    work.wait()
    work.wait()
    return gloo_probe.blocked_ns() - before


def wire(rank, folder):
    seen = []
    gloo_probe.set_wire(lambda ranks, nbytes: (seen.append([ranks, nbytes]), time.sleep(0.05)))
    with unrecorded():
        work = dist.all_reduce(torch.ones(1), async_op=True)
    work.wait()
    hidden_ns = gloo_probe.blocked_ns()
    (dist.send if rank else dist.recv)(torch.ones(2), 1 - rank)
    leave = gloo_probe.enter_collective(None, 400)
    time.sleep(0.007)
    leave()
    return {"seen": seen, "hidden_ns": hidden_ns}


def faults(rank, folder):
    gloo_probe.set_wire(lambda ranks, nbytes: 1 / 0)
    total = torch.ones(1)
    dist.all_reduce(total)
    dist.all_reduce(total)
    gloo_probe._probe._ring.push = None
    dist.all_reduce(total)
    dist.all_reduce(total)
    return total.item()


def missing_folder(rank, folder):
    os.environ["NCCLPROBE_RING_DIR"] = str(folder / "absent")
    dist.barrier()
    dist.barrier()
    return gloo_probe.blocked_ns()


def subclass(rank, folder):
    class Custom(dist.ProcessGroup):
        pass

    try:
        Custom(0, 1).allreduce([torch.ones(1)])
    except Exception as error:
        return type(error).__name__


def hang(rank, folder):
    """Rank 3 stops; 2 waits for its message, and 0 and 1 wait for both in a collective."""
    dist.barrier()
    if rank == 2:
        threading.Thread(target=dist.recv, args=(torch.ones(1), 3), daemon=True).start()
    elif rank < 2:
        threading.Thread(target=dist.all_reduce, args=(torch.ones(1),), daemon=True).start()
    monitor = CallMonitor(folder)
    wait_until(lambda: sum(each.entered > each.finished for each in monitor.positions()) == 3)
    wait_until(lambda: sum(each.issued for each in monitor.positions()) == 7)
    positions = monitor.positions()
    (folder / f"seen{rank}").touch()
    wait_until(lambda: len(list(folder.glob("seen*"))) == 4)
    return positions


def _rank_0_is_in_call(folder, number):
    return any(p.rank == 0 and p.entered == number for p in CallMonitor(folder).positions())


def run(scenario, world_size, root):
    folder = root / scenario.__name__
    folder.mkdir()
    children = []
    for rank in range(world_size):
        if child := os.fork():
            children.append(child)
            continue
        try:
            os.environ.update(
                RANK=str(rank),
                GLOO_SOCKET_IFNAME="lo",
                NCCLPROBE_RING_DIR=str(folder),
                NCCLPROBE_LOG_PATH=str(folder / "ncclprobe.log"),
            )
            store = f"file://{folder}/store"
            dist.init_process_group("gloo", store, rank=rank, world_size=world_size)
            (folder / f"result{rank}.json").write_text(json.dumps(scenario(rank, folder)))
            wait_until(lambda: len(list(folder.glob("result*"))) == world_size)
        except BaseException:
            traceback.print_exc()
            (folder / f"result{rank}.failed").touch()
        finally:
            os._exit(0)
    for child in children:
        os.waitpid(child, 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    gloo_probe.install()
    gloo_probe.install()
    for each in (every_operation, late_peer, wire, faults, missing_folder, subclass):
        run(each, 2, Path(sys.argv[1]))
    run(hang, 4, Path(sys.argv[1]))
