"""torch.cuda's streams and events, for a CPU build of PyTorch.

A stream has `stamp()`, which returns a function that gives the time in milliseconds at which the
stream got that far, or None until it has.
"""

import contextlib
import types

import torch


def install(stream, patch=setattr):
    """Returns the state: the current `stream`, whether it is `capturing`, and counts of events."""
    state = types.SimpleNamespace(stream=stream, capturing=False, made=0, recorded=0)

    class Event:
        def __init__(self, enable_timing=False):
            state.made += 1

        def record(self, stream=None):
            assert not state.capturing, "an event was recorded in a graph"
            state.recorded += 1
            self.time = (stream or state.stream).stamp()

        def query(self):
            assert not state.capturing, "an event was read during a capture"
            return self.time() is not None

        def elapsed_time(self, end):
            return end.time() - self.time()

        def wait(self, stream=None):
            (stream or state.stream).wait_until(self.time())

    for name, value in {
        "Event": Event,
        "current_stream": lambda device=None: state.stream,
        "is_current_stream_capturing": lambda: state.capturing,
        "device": lambda device: contextlib.nullcontext(),
        "max_memory_reserved": lambda: 1 << 30,
        "memory_reserved": lambda: 1 << 30,
        "mem_get_info": lambda: (7 << 30, 8 << 30),
    }.items():
        patch(torch.cuda, name, value)
    return state
