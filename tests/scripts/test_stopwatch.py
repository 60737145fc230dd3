"""The stopwatch on a simulated GPU, with PyTorch's own functions for collectives."""

import functools
import threading

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_patches.profiling.stopwatch import Stopwatch
from tests.probe import cuda_double

PEER_MS = 30


class Gpu:
    """Work starts once the host has issued it and its stream is free."""

    def __init__(self, patch):
        self.host_ms, self.stuck = 0.0, False
        self.main, self.side = Stream(self), Stream(self)
        self.cuda = cuda_double.install(self.main, patch)
        self.stopwatch = Stopwatch("cuda", 1)
        self.stopwatch.resume()

    def run(self, ms):
        stream = self.cuda.stream
        stream.wait_until(self.host_ms)
        stream.free_at += ms

    def synchronize(self):
        self.host_ms = max(self.host_ms, self.main.free_at)

    def span(self, name, *parts):
        self.stopwatch.start(name)
        for part in parts:
            part() if callable(part) else self.run(part)
        self.stopwatch.stop(name)

    def on_side(self, *parts):
        self.cuda.stream = self.side
        for part in parts:
            part() if callable(part) else self.run(part)
        self.cuda.stream = self.main

    def sample(self, work, time_ms=100):
        """What is reported of a sampled step that does this work."""
        self.stopwatch.end_step(1000)
        work()
        self.stopwatch.end_step(time_ms)
        return self.stopwatch.end_step(1000)

    def sampled_steps(self, steps, time_ms=1000, work=lambda: None):
        sampled = []
        for step in range(1, steps + 1):
            sampled += [step] * self.stopwatch.timing
            self.span("forward_ms", 1, work)
            self.stopwatch.end_step(time_ms)
        return sampled


class Stream:
    device = 0

    def __init__(self, gpu):
        self._gpu, self.free_at = gpu, 0.0

    def wait_until(self, ms):
        self.free_at = max(self.free_at, ms)

    def stamp(self):
        at = max(self.free_at, self._gpu.host_ms)
        return lambda: None if self._gpu.stuck else at


class Work(dist.Work):
    pass


@pytest.fixture
def gpu(monkeypatch):
    """Each collective holds its stream for PEER_MS, at the moment that NCCL's would."""
    gpu = Gpu(monkeypatch.setattr)
    batches = []

    def issue(group, *args):
        asynchronous = getattr(args[-1], "asyncOp", True)
        if batches:
            batches[-1] = asynchronous
            return None
        return Work() if asynchronous else gpu.run(PEER_MS)

    names = "allreduce allreduce_coalesced broadcast send recv barrier alltoall_base "
    names += "all_to_all_single all_gather_single _allgather_base reduce_scatter_single "
    names += "_reduce_scatter_base"
    for name in names.split():
        monkeypatch.setattr(dist.ProcessGroup, name, issue, raising=False)
    monkeypatch.setattr(dist.ProcessGroup, "_start_coalescing", lambda *_: batches.append(True))
    monkeypatch.setattr(
        dist.ProcessGroup,
        "_end_coalescing",
        lambda *_: Work() if batches.pop() else gpu.run(PEER_MS),
    )
    monkeypatch.setattr(dist.Work, "wait", lambda *_: gpu.run(PEER_MS))
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield gpu
    gpu.stopwatch.pause()
    dist.destroy_process_group()


def all_reduce():
    dist.all_reduce(torch.zeros(2))


def coalesced(device=None, async_ops=False):
    with dist._coalescing_manager(device=device, async_ops=async_ops) as manager:
        all_reduce()
        all_reduce()
    manager.wait()


COLLECTIVES = {
    "all_reduce": all_reduce,
    "asynchronous": lambda: dist.all_reduce(torch.zeros(2), async_op=True).wait(),
    "all_gather": lambda: dist.all_gather_into_tensor(torch.zeros(2), torch.zeros(1)),
    "reduce_scatter": lambda: dist.reduce_scatter_tensor(torch.zeros(1), torch.zeros(2)),
    "all_to_all": lambda: dist.all_to_all_single(torch.zeros(2), torch.zeros(2)),
    "receive": lambda: dist.recv(torch.zeros(2), 1),
    "coalesced": coalesced,
    "coalesced_on_device": functools.partial(coalesced, torch.device("cpu")),
    "parameter_gather": functools.partial(coalesced, async_ops=True),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_wait_for_peers_is_in_no_span(gpu, name):
    wait = COLLECTIVES[name]

    def step():
        gpu.span("forward_ms", 1, lambda: gpu.span("layer_ms", 4, wait, 5))
        gpu.span("optimizer_ms", wait, 3)
        wait()

    measured = gpu.sample(step, time_ms=13 + 3 * PEER_MS)
    assert gpu.main.free_at == 13 + 3 * PEER_MS
    expected = {"compute_ms": 10, "layer_ms": 9, "optimizer_ms": 3, "wait_ms": 3 * PEER_MS}
    assert {name: measured[name] for name in expected} == expected
    assert measured["host_ms"] == 0


@pytest.mark.parametrize(("main_ms", "compute_ms"), [(10, 15), (50, 50)])
def test_a_side_streams_wait_counts_as_far_as_it_holds_the_compute_stream_up(
    gpu, main_ms, compute_ms
):
    """As in context parallelism, which receives and attends on a second stream."""

    def attend():
        done = torch.cuda.Event()
        gpu.on_side(COLLECTIVES["receive"], 5, done.record)
        gpu.run(main_ms)
        done.wait()

    assert gpu.sample(lambda: gpu.span("forward_ms", attend))["compute_ms"] == compute_ms


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def test_autograds_thread_is_watched_and_other_threads_are_not(gpu):
    weight = torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: all_reduce())

    def step():
        gpu.span("forward_ms", lambda: in_thread(all_reduce))
        gpu.span("backward_ms", 2, lambda: in_thread(weight.backward))

    measured = gpu.sample(step)
    assert (measured["forward_ms"], measured["backward_ms"]) == (PEER_MS, 2)


@pytest.mark.parametrize("loading_ms", [0, 25])
def test_data_time_is_how_long_the_loader_leaves_the_gpu_idle(gpu, loading_ms):
    def get_batch():
        gpu.synchronize()
        gpu.host_ms += loading_ms
        dist.broadcast(torch.zeros(2), 0)

    def step():
        for _ in range(2):
            gpu.span("data_ms", get_batch)
            gpu.span("forward_ms", 10)
            gpu.span("backward_ms", 20)

    assert gpu.sample(step)["data_ms"] == 2 * loading_ms


@pytest.mark.parametrize(("own_code_ms", "host_ms"), [(15, 0), (70, 50)])
def test_host_time_is_how_long_the_script_leaves_the_gpu_idle(gpu, own_code_ms, host_ms):
    def step():
        gpu.span("forward_ms", 20)
        gpu.host_ms += own_code_ms
        gpu.span("backward_ms", 20)

    assert gpu.sample(step)["host_ms"] == host_ms


def test_a_sample_keeps_its_own_tokens_and_duration(gpu):
    reports = []
    for step in range(1, 9):
        gpu.stopwatch.count_tokens(100 * step)
        gpu.span("forward_ms", step)
        reports.append(gpu.stopwatch.end_step(10 * step))
    names = ("compute_ms", "tokens", "wait_ms", "sampled_step_ms")
    samples = [[report[name] for name in names] for report in reports if "compute_ms" in report]
    assert samples == [[2, 200, 18, 20], [7, 700, 63, 70]]


def test_every_step_is_sampled_on_request(gpu):
    assert gpu.sampled_steps(10) == [2, 7]
    gpu.stopwatch.sample_every_step = True
    times = []
    for step in range(1, 7):
        gpu.span("forward_ms", step)
        times.append(gpu.stopwatch.end_step(100).get("compute_ms"))
    assert times == [None, None, 2, 3, 4, 5]


def test_other_steps_have_no_event_and_no_wrapper(gpu):
    bare = dist.ProcessGroup.allreduce, dist.Work.wait, torch.cuda.synchronize
    gpu.sampled_steps(2)
    recorded = gpu.cuda.recorded
    assert gpu.sampled_steps(3, work=all_reduce) == []
    assert gpu.cuda.recorded == recorded
    assert bare == (dist.ProcessGroup.allreduce, dist.Work.wait, torch.cuda.synchronize)


def test_short_steps_with_many_collectives_are_sampled_rarely(gpu):
    def many():
        for _ in range(50):
            all_reduce()

    *_, earlier, last = gpu.sampled_steps(250, time_ms=50, work=many)
    assert last - earlier == 80 and last % 5 == 2


def test_a_long_step_reuses_its_events(gpu):
    measured = gpu.sample(lambda: gpu.span("forward_ms", *[1, all_reduce] * 3000))
    assert measured["compute_ms"] == 3000 and gpu.cuda.made < 600


def test_a_gpu_that_lags_is_never_waited_for(gpu):
    gpu.stopwatch.sample_every_step, gpu.stuck = True, True
    assert len(gpu.sampled_steps(30)) < 6
    gpu.stuck = False
    assert gpu.stopwatch.end_step(100)["compute_ms"] == 1


def test_a_step_that_captures_a_graph_is_left_out(gpu):
    def capture():
        gpu.span("forward_ms", 5)
        gpu.cuda.capturing = True
        gpu.span("backward_ms", all_reduce)
        gpu.cuda.capturing = False

    assert "compute_ms" not in gpu.sample(capture)
    assert not gpu.stopwatch.broken and gpu.sampled_steps(5)


def test_a_fault_turns_measuring_off_and_the_collective_runs(gpu, monkeypatch, capsys):
    bare = dist.ProcessGroup.allreduce

    def step():
        monkeypatch.setattr(torch.cuda.Event, "record", None)
        all_reduce()
        gpu.span("forward_ms", all_reduce)

    assert gpu.sample(step) == {}
    assert gpu.main.free_at == 2 * PEER_MS and dist.ProcessGroup.allreduce is bare
    assert capsys.readouterr().err.count("measurements are off") == 1
