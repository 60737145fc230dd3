"""A rank's random number generators."""

import random
from typing import Any

import numpy as np
import torch
from megatron.core import tensor_parallel


def capture_rng() -> dict[str, Any]:
    """Only tensors and plain values, so that it loads without unpickling any class."""
    name, keys, *rest = np.random.get_state()
    tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(),
        "tracked": {
            name: state.get_state() if isinstance(state, torch.Generator) else state
            for name, state in tracked.items()
        },
    }


def restore_rng(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state(state["cuda"])
    tracker = tensor_parallel.get_cuda_rng_tracker()
    tracked = tracker.get_states()
    for name, saved in state["tracked"].items():
        if isinstance(tracked.get(name), torch.Generator):
            tracked[name].set_state(saved)
        else:
            tracked[name] = saved
    tracker.set_states(tracked)
