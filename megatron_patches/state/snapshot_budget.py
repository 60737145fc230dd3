"""Measure what each node has and needs, for the budget. Every rank makes the same calls."""

import shutil
from collections import defaultdict
from typing import NamedTuple

import torch

from failslow.protocol.worker_messages import Assignment
from failslow.storage.budget import NodeMemory
from failslow.system import host
from megatron_patches.distributed.collectives import exchange_device, gather_json


class Needs(NamedTuple):
    """One rank's, in bytes."""

    part: int
    unique: int
    saved: int
    """Its share of a checkpoint."""


def measure(assignment: Assignment, needs: Needs, held: int) -> list[NodeMemory]:
    """By node. `held` is what this rank's places take already."""
    staged = max(0, needs.saved - _pinned_cache()) if assignment.job.saves_in_folder else 0
    free = (host.memory_room(), shutil.disk_usage(assignment.memory_folder).free)
    ranks = defaultdict(list)
    for rank, numbers in enumerate(gather_json((needs.part, needs.unique, staged, held, *free))):
        ranks[assignment.node_of(rank)].append(numbers)
    nodes = []
    for _, rows in sorted(ranks.items()):
        *added, memory, folder = zip(*rows, strict=True)
        part, unique, save, taken = map(sum, added)
        nodes.append(NodeMemory(part, unique, save, min(memory) + taken, min(folder) + taken))
    return nodes


def _pinned_cache() -> int:
    """PyTorch keeps what an earlier save has staged, and the next one uses it again."""
    if exchange_device().type != "cuda" or not hasattr(torch.cuda, "host_memory_stats"):
        return 0
    return int(torch.cuda.host_memory_stats().get("allocated_bytes.current", 0))
