"""Make a worker misbehave in its update, or with a snapshot, while the file TEST_FAULT exists.

The file holds JSON: what to `do`, and who does it, by `rank`, split of `layers` or `tokens` a step.
With `step`, it waits for that step.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

splits = []


def stuck_in_a_driver():
    time.sleep(3600)


def due(kinds, **more):
    """The fault, if it is of these kinds and this is its moment."""
    path = Path(os.environ["TEST_FAULT"])
    try:
        fault = json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    facts = {"rank": int(os.environ["RANK"]), "layers": list(splits[-1]) if splits else None}
    if any(fault.get(name, value) != value for name, value in (facts | more).items()):
        return None
    if not kinds(fault["do"]):
        return None
    if not fault.get("again"):
        path.unlink(missing_ok=True)
    return fault


def misread(data, span):
    """A snapshot is written in a thread of its own, and is loaded in the main one."""
    loading = threading.current_thread() is threading.main_thread()
    if span.name.endswith("linear_fc1.weight/exp_avg"):
        if loading and due("flip a bit".__eq__):
            data = data.clone()
            data[0] ^= 1
        if not loading and due("die in a snapshot".__eq__):
            os.kill(os.getpid(), signal.SIGKILL)
    return data


def spoil(optimizer, step):
    """A weight that no pass reads is wrong but finite, and grows until an update overflows."""
    weight = optimizer.param_groups[0]["params"][0]
    positions = (each for each in optimizer.param_groups[0]["params"] if len(each) == 64)
    if (unused := next(positions, None)) is None:
        return
    if due("spoil a weight".__eq__, step=step):
        unused.data[-1, 0] = 1e3
    if unused.data[-1, 0] > 1e2:
        unused.data[-1, 0] *= 10
    if unused.data[-1, 0] > 1e11:
        weight.grad.fill_(float("inf"))


def misbehave(tokens, optimizer):
    path, step = Path(os.environ["TEST_FAULT"]), int(next(iter(optimizer.state.values()))["step"])
    spoil(optimizer, step + 1)
    in_update = ("run out of memory", "raise", "overflow", "pause", "hang", "leave an orphan")
    if not (fault := due(in_update.__contains__, tokens=tokens, step=step + 1)):
        return
    if fault["do"] == "run out of memory":
        raise RuntimeError("CUDA out of memory")
    if fault["do"] == "raise":
        raise ValueError("the first failure")
    if fault["do"] == "overflow":
        optimizer.param_groups[0]["params"][0].grad.fill_(float("inf"))
    if fault["do"] == "pause":
        time.sleep(fault["seconds"])
    if fault["do"] == "hang":
        stuck_in_a_driver()
    if fault["do"] == "leave an orphan":
        orphan = subprocess.Popen(["sleep", "3600"], start_new_session=True)
        path.with_suffix(".orphan").write_text(str(orphan.pid))


def arm():
    if {"megatron_patches.adapters.bundled.trainer", "megatron.training"} & sys.modules.keys():
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        from megatron_patches.profiling.stopwatch import Stopwatch
        from megatron_patches.state.keeper import StateKeeper
        from megatron_patches.state.shards import ShardSet

        follow, read = StateKeeper.follow, ShardSet.read

        def note_split(keeper, state, layers):
            splits.append(layers)
            follow(keeper, state, layers)

        def faulty_read(shards, span):
            return misread(read(shards, span), span)

        StateKeeper.follow, ShardSet.read = note_split, faulty_read

        counted, count_tokens = [], Stopwatch.count_tokens

        def count(stopwatch, tokens):
            counted.append(tokens)
            count_tokens(stopwatch, tokens)

        def before_update(optimizer, *_):
            misbehave(sum(counted), optimizer)
            counted.clear()

        Stopwatch.count_tokens = count
        register_optimizer_step_pre_hook(before_update)


os.register_at_fork(after_in_child=arm)
