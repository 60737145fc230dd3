"""What a first step shows of calls between replicas, and the count that its losses get."""

from unittest import mock

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import combined_1f1b, schedules
from torch.distributed import all_to_all_single, reduce_scatter_tensor

from megatron_patches.training.micro_batches import collective_watch
from megatron_patches.training.micro_batches.collective_watch import CollectiveWatch
from megatron_patches.training.micro_batches.passes import Passes
from tests.state.ranks import run_ranks


def exchange(group):
    peer = dist.get_process_group_ranks(group)[1 - group.rank()]
    sending = dist.isend(torch.ones(1), peer, group)
    dist.recv(torch.ones(1), peer, group)
    sending.wait()


def reduce_in_backward(group):
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda gradient: dist.all_reduce(gradient, group=group))
    weight.sum().backward()


CALLS = (
    lambda group: dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX, group),
    lambda group: all_to_all_single(torch.ones(2), torch.ones(2), group=group),
    lambda group: reduce_scatter_tensor(torch.ones(1), torch.ones(2), group=group),
    lambda group: dist.all_gather_object([0, 0], 0, group),
    lambda group: dist.barrier(group),
    # As from C++, past every function of torch.distributed and method of ProcessGroup.
    lambda group: group._get_backend(torch.device("cpu")).allreduce([torch.ones(1)]).wait(),
    reduce_in_backward,
    exchange,
)


def watch_calls(rank):
    within, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

    def watched(call, group, passes=4):
        watch = CollectiveWatch(lambda other: other // 2 == rank // 2)
        for _ in range(passes):
            with watch.watching("forward"):
                call(group)
        return watch

    for number, call in enumerate(CALLS):
        assert watched(call, across).met_repeatedly(4, chunks=1), number
        assert not watched(call, within).met_repeatedly(4, chunks=1), number
    # Each chunk's gradients are reduced once, which is no meeting in each micro-batch.
    assert not watched(CALLS[0], across, passes=2).met_repeatedly(4, chunks=2)
    assert watched(CALLS[0], across).met_repeatedly(4, chunks=8)
    assert not watched(CALLS[0], across).blind

    # NCCL counts no sends, and another backend may count nothing.
    with mock.patch.object(collective_watch, "count_collectives", return_value=0):
        assert watched(exchange, across).met_repeatedly(4, chunks=1)
    with mock.patch.object(collective_watch, "count_collectives", side_effect=RuntimeError):
        assert watched(CALLS[0], within).blind


def test_any_call_across_replicas_is_seen_and_none_within_one():
    run_ranks(watch_calls)


def test_every_schedule_divides_by_the_even_count_and_only_in_a_training_step(monkeypatch):
    passes = Passes(even=4)
    for owner, name in (
        (schedules, "forward_step"),
        (combined_1f1b, "combined_forward_backward_step"),
    ):
        monkeypatch.setattr(
            owner, name, lambda step, data, model, num_microbatches: num_microbatches
        )
        with passes.weighed_evenly():
            assert getattr(owner, name)(None, None, None, 7) == 4
            assert getattr(owner, name)(None, None, None, num_microbatches=7) == 4
        assert getattr(owner, name)(None, None, None, 7) == 7
