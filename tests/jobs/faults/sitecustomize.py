"""Make a worker misbehave in its optimizer step while the file TEST_FAULT names exists.

The file holds JSON: what to `do`, and who does it, by `rank`, split of `layers` or `tokens` a step.
With `step`, it waits for that step.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def stuck_in_a_driver():
    time.sleep(3600)


def misbehave(tokens, optimizer):
    path = Path(os.environ["TEST_FAULT"])
    try:
        fault = json.loads(path.read_text())
    except (OSError, ValueError):
        return
    assignment = json.loads(Path(os.environ["FAILSLOW_ASSIGNMENT"]).read_text())
    facts = {"rank": int(os.environ["RANK"]), "layers": assignment["launch"]["plan"]["layers"]}
    facts["tokens"] = tokens
    facts["step"] = int(next(iter(optimizer.state.values()))["step"]) + 1
    if any(fault.get(name, value) != value for name, value in facts.items()):
        return
    if not fault.get("again"):
        path.unlink(missing_ok=True)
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
    if {"megatron_patches.adapters.bundled.run", "megatron.training"} & sys.modules.keys():
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        from megatron_patches.profiling.stopwatch import Stopwatch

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
