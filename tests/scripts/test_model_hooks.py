"""Timing follows a model that is rebuilt, and tells a hybrid model's kinds of layer apart."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from megatron.core.pipeline_parallel import schedules
from torch.utils.checkpoint import checkpoint

from megatron_patches.distributed import topology
from megatron_patches.profiling import model_hooks, timeline
from megatron_patches.profiling.stopwatch import Stopwatch


@pytest.fixture
def schedule(monkeypatch):
    def forward_step(forward_step_func, data_iterator, model):
        return model(torch.ones(1))

    def backward_step(output_tensor):
        output_tensor.backward()

    monkeypatch.setattr(schedules, "forward_step", forward_step)
    monkeypatch.setattr(schedules, "backward_step", backward_step)
    yield
    model_hooks._schedule.cache_clear()


def test_a_rebuilt_model_is_timed_once_and_the_old_one_is_let_go(schedule):
    stopwatch, pacer = Stopwatch("cpu", 1), SimpleNamespace(stretching=False)
    started = []
    stopwatch.start = started.append
    old = []
    for _ in range(3):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(2):
            model_hooks.instrument(stopwatch, pacer, [model], optimizer)
        old += [weakref.ref(model), weakref.ref(optimizer)]
    stopwatch.resume()
    schedules.forward_step(None, None, model)
    optimizer.step()
    assert started == ["data_ms", "forward_ms", "optimizer_ms"]
    gc.collect()
    assert [ref() for ref in old] == [None] * 4 + [model, optimizer]


FORWARD_MS = {"M": 1, "*": 10, "-": 100, "E": 1000}
PATTERN = "MM*-ME"


class Clock:
    """It moves only by the layers' work, and is also a drill's pacer."""

    def __init__(self, pace_ms):
        self.ms, self.stretching, self._pace_ms, self._working = 0, bool(pace_ms), pace_ms, False

    def work(self, ms):
        self.ms += ms

    def begin_work(self):
        self._working = True

    def end_work(self, paces):
        self.work(self._working * paces * self._pace_ms)
        self._working = False


class Layer(torch.nn.Module):
    def __init__(self, kind, number, clock):
        super().__init__()
        self.kind, self.layer_number, self.clock = kind, number, clock
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, hidden_states):
        self.clock.work(FORWARD_MS[self.kind])
        inner = hidden_states * self.weight
        if inner.requires_grad:
            inner.register_hook(lambda _: self.clock.work(2 * FORWARD_MS[self.kind]))
        return inner + 1 if self.kind == "M" else (inner + 1, None)


class HybridStack(torch.nn.Module):
    pre_process = True

    def __init__(self, clock, recompute):
        super().__init__()
        self.config = SimpleNamespace(num_moe_experts=2, recompute_granularity=recompute)
        self.layer_type_list = list(PATTERN)
        self.layers = torch.nn.ModuleList(Layer(k, n, clock) for n, k in enumerate(PATTERN, 1))

    def forward(self, hidden):
        for first in range(0, len(self.layers), 2):
            if self.config.recompute_granularity:
                hidden = checkpoint(self.run_pair, first, hidden, use_reentrant=True)
            else:
                hidden = self.run_pair(first, hidden)
        return hidden

    def run_pair(self, first, hidden):
        for layer in self.layers[first : first + 2]:
            hidden = layer(hidden_states=hidden)
            hidden = hidden[0] if isinstance(hidden, tuple) else hidden
        return hidden


@pytest.mark.parametrize("pace_ms", [0, 5])
@pytest.mark.parametrize(("recompute", "frozen"), [(None, False), (None, True), ("full", False)])
def test_a_hybrid_models_layers_are_timed_by_kind(
    schedule, monkeypatch, recompute, frozen, pace_ms
):
    clock, stopwatch = Clock(pace_ms), Stopwatch("cpu", 1)
    monkeypatch.setattr(timeline, "working_ns", lambda: clock.ms * 10**6)
    embedding = torch.nn.Linear(1, 1).requires_grad_(not frozen)
    model = torch.nn.Sequential(embedding, HybridStack(clock, recompute))
    model_hooks.instrument(stopwatch, clock, [model], torch.optim.SGD(model.parameters()))
    stopwatch.resume()
    for output in [schedules.forward_step(None, None, model) for _ in range(2)]:
        schedules.backward_step(output)
    measured = stopwatch.end_step(clock.ms)
    columns = {"M": "mamba_ms", "*": "attention_ms", "-": "dense_mlp_ms", "E": "expert_mlp_ms"}
    for kind, column in columns.items():
        each_ms = FORWARD_MS[kind] * (4 if recompute else 3) + 3 * pace_ms
        assert measured[column] == 2 * PATTERN.count(kind) * each_ms
    assert measured["layer_ms"] == measured["compute_ms"] == clock.ms
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_the_ranks_tell_the_kinds_of_all_layers(monkeypatch):
    monkeypatch.setattr(topology, "gather", lambda own: [[(7, "*"), (6, "-")], own])
    assert topology.layer_kinds([HybridStack(None, None)]) == (*PATTERN, "-", "*")
    for last, expected in (("*-", ()), ("*E", ("*-", "*E"))):
        monkeypatch.setattr(topology, "gather", lambda _, last=last: [[(0, "*-")], [(1, last)]])
        assert topology.layer_kinds([]) == expected
