"""Move the state of real megatron-core models between splits, on four ranks.

Each case trains two steps, and its state goes through a snapshot into a model with another split
and other weights. Both train on. The arguments are a folder for the outcomes, and the cases' names.
"""

# ruff: noqa: E402

import gc
import json
import os
import sys
import weakref
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from megatron_patches.emulation.cpu import redirect_cuda
from tests.state import engine_stub
from tests.state.cases import CASES, LOSSY, SNAPSHOTS, on_engine

# Megatron takes Transformer Engine for everything once it can import it.
engine_stub.install() if on_engine(sys.argv[2]) else redirect_cuda()

import numpy as np
import torch

from failslow.protocol.snapshots import Origin
from megatron_patches.adapters.pytorch.megatron_core import split_of
from megatron_patches.distributed.collectives import gather
from megatron_patches.state.inventory import is_wrapper
from megatron_patches.state.lineage import Lineage
from megatron_patches.state.optimizer_shards import bucket_groups
from megatron_patches.state.shards import FACTOR, ShardSet
from megatron_patches.state.snapshots import Snapshots
from megatron_patches.state.training_state import TrainingState
from tests.state import moments, oddities
from tests.state.models import build, initialize, train
from tests.state.ranks import assignment, run_ranks


def copy_out(shards):
    """The spans and bytes of all ranks. Those of scaled moments depend on the slices."""
    shards = [shard for shard in shards if not (shard.scaled or shard.name.endswith(FACTOR))]
    own = [(s.span, ShardSet([s]).read(s.span).clone().numpy(), s.copies) for s in shards]
    return [piece for pieces in gather(own) for piece in pieces]


def census(pieces):
    """For each byte of each name: how many ranks hold it, the sum of its values, and its shares."""
    ends = defaultdict(int)
    for span, *_ in pieces:
        ends[span.name] = max(ends[span.name], span.end)
    totals = {name: np.zeros((3, end)) for name, end in ends.items()}
    for span, data, copies in pieces:
        totals[span.name][:, span.start : span.end] += np.broadcast_arrays(1, data, 1 / copies)
    return totals


def unequal(first, second):
    return sorted(n for n in first | second if not np.array_equal(first.get(n), second.get(n)))


def changed_by_passes(state, optimizer, steps):
    """The names of what changes between the end of a step and the next update, but is not early."""
    shards = [shard for shard in state.shards() if not shard.early]
    before, changed, update = [shard.tensor.clone() for shard in shards], [], optimizer.step

    def look_first():
        pairs = zip(shards, before, strict=True)
        changed.extend(shard.name for shard, old in pairs if not torch.equal(shard.tensor, old))
        return update()

    optimizer.step = look_first
    losses = next(steps)
    del optimizer.step
    return changed, losses


def parts_of(quantized):
    return [value for value in vars(quantized).values() if type(value) is torch.Tensor]


def free(state, chunks):
    """The bytes that stay though all is still referred to, and weak references to the model."""
    tensors = [shard.tensor for shard in state.shards() if not shard.early]
    for weight in (weight for chunk in chunks for weight in chunk.parameters()):
        tensors += [weight.main_grad, *(parts_of(weight) if is_wrapper(weight) else [weight])]
    parts = [part for chunk in chunks for part in (*chunk.modules(), *chunk.parameters())]
    state.free()
    return sum(t.untyped_storage().nbytes() for t in tensors), list(map(weakref.ref, parts))


def begin_gathers(case, chunks):
    """As --overlap-param-gather-with-optimizer-step does. Returns spies on their handles."""
    for chunk in chunks if case.overlap else ():
        chunk.start_param_sync(force_dispatch=True)
    groups = [group for chunk in chunks if case.overlap for group in bucket_groups(chunk)]
    for group in groups:
        group.param_gather_handle = mock.Mock(wraps=group.param_gather_handle)
    return [group.param_gather_handle for group in groups]


def less_dropped(case, state):
    kept = [s for s in state.shards() if not (case.dropped and case.dropped in s.name)]
    return mock.patch.object(state, "shards", lambda: kept) if case.dropped else nullcontext()


def train_undisturbed(case, snapshots, step):
    chunks, optimizer = build(case, case.before, seed=100)
    state, steps = TrainingState(chunks, optimizer), train(case, chunks, optimizer, range(5))
    next(steps), next(steps)
    saved = copy_out(state.shards()), moments.whole_moments(state)
    with less_dropped(case, state):
        snapshots.take(state, {}, step, ()).result()
    late, losses = changed_by_passes(state, optimizer, steps)
    losses = [losses, *steps]
    outcome = {"changed_late": late, "unnamed": state.unnamed()}
    final = census(copy_out(state.shards()))
    gathers = begin_gathers(case, chunks)
    outcome["bytes_kept"], references = free(state, chunks)
    outcome["gathers_awaited"] = [handle.wait.called for handle in gathers]
    return saved, losses, final, outcome, references


def check(case, snapshots, step):
    initialize(case)
    saved, expected, final, outcome, references = train_undisturbed(case, snapshots, step)
    gc.collect()
    outcome["objects_kept"] = [type(each()).__name__ for each in references if each() is not None]
    if case.engine:
        manager = sys.modules["transformer_engine.pytorch.fp8"].FP8GlobalStateManager
        outcome["objects_kept"] += list(manager.global_amax_history_buffer)

    chunks, optimizer = build(case, case.after, seed=200)
    state = TrainingState(chunks, optimizer)
    state.make_optimizer_state()
    with less_dropped(case, state):
        snapshots.load(state, snapshots.latest)
    before = census(saved[0])
    outcome["moment_error"] = moments.worst_error(saved[1], moments.whole_moments(state))
    outcome["unequal_after_loading"] = unequal(before, census(copy_out(state.shards())))
    outcome["miscounted"] = [name for name, sums in before.items() if not np.allclose(sums[2], 1)]
    found = list(train(case, chunks, optimizer, range(2, 5)))
    outcome["unequal_after_training"] = unequal(final, census(copy_out(state.shards())))
    outcome["loss_errors"] = np.abs(np.subtract(found, expected)).ravel().tolist()
    outcome["unnamed"] += state.unnamed()
    outcome["split"] = split_of(chunks, 2)
    state.free()
    return gather(outcome)


def check_all(rank, folder, chosen):
    # Collections then skip what was imported.
    gc.freeze()
    place = assignment(folder, rank, 1)
    snapshots = Snapshots(place, Lineage({}, Origin()), True)
    for step, name in enumerate(chosen, 1):
        if name == "oddities":
            outcome = oddities.findings()
        elif name in SNAPSHOTS:
            outcome = moments.findings(SNAPSHOTS[name], snapshots, place.memory_folder, step)
        else:
            outcome = check((CASES | LOSSY)[name], snapshots, step)
        assert len(os.listdir("/proc/self/task")) < 40, "Process groups are piling up"
        if rank == 0:
            (folder / f"{name}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    run_ranks(check_all, Path(sys.argv[1]), sys.argv[2:])
