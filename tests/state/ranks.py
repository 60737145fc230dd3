"""Run a function as the real ranks of a Gloo job. They are forked, so imports are paid for once."""

import datetime
import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist

from failslow.config.job import resolve
from failslow.protocol.orders import Launch, Resume
from failslow.protocol.worker_messages import Assignment
from failslow.topology.split import Plan

RANKS = 4


def run_ranks(function, *arguments, count=RANKS):
    def run(rank, store):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        patience = datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", f"file://{store}", patience, count, rank)
        function(rank, *arguments)
        dist.barrier()

    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=run, args=(r, f"{folder}/store")) for r in range(count)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
        finally:
            for process in filter(fork.Process.is_alive, ranks):
                process.kill()
                process.join()
    assert [process.exitcode for process in ranks] == [0] * count, "The ranks' stderr says why"


def assignment(folder, rank, generation, placement=()):
    """Two nodes of two ranks, each with a memory folder of its own."""
    job = resolve(
        {"tp": 1, "pp": 1, "nproc_per_node": 2, "logdir": folder}, {}, None, (), lambda _: 0
    )
    plan = Plan(placement=placement)
    launch = Launch(
        generation=generation,
        nnodes=job.nnodes,
        topology=job.topology,
        plan=plan,
        resume=Resume(source="memory", generation=generation - 1),
        rendezvous_addr="",
        rendezvous_port=0,
        shared_checkpoints=True,
    )
    memory = folder / f"node{plan.slot_of(rank) // 2}"
    memory.mkdir(exist_ok=True)
    return Assignment(job=job, launch=launch, log_folder=folder, memory_folder=memory)
