"""Snapshots on the double of a GPU. Each mend is also taken out, to show that it then fails."""

import contextlib
import importlib
import io
import itertools
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from failslow.protocol.snapshots import Origin
from failslow.system.background import Background
from megatron_patches.runtime.channel import StateError
from megatron_patches.state import buffer, captures, checksum, snapshot_writer, snapshots
from megatron_patches.state.lineage import Lineage
from megatron_patches.state.shards import Shard
from tests.harness import wait_until
from tests.state import gpu_double
from tests.state.ranks import assignment, run_ranks

PIECE, ELEMENTS, WARM_UP = 1 << 16, 30_000, 2


class Trainer:
    """Each step adds one to every weight. Its passes add one to a buffer."""

    def __init__(self, folder, elements=ELEMENTS):
        self.gpu, self.step, self.graph = gpu_double.Gpu(), 0, None
        buffer._PINNED_AT_ONCE = PIECE
        snapshots.exchange_device = lambda: gpu_double.CUDA
        self.weights = [gpu_double.DeviceTensor(torch.zeros(elements)) for _ in range(4)]
        self.counts = gpu_double.DeviceTensor(torch.zeros(3))
        shards = [Shard(f"weight{n}", 0, each) for n, each in enumerate(self.weights)]
        self.state = SimpleNamespace(
            shards=lambda: [*shards, Shard("counts", 0, self.counts, early=True)],
            scalars=dict,
            finish_loading=lambda: None,
            restore_scalars=lambda _: None,
            has_optimizer_state=lambda: False,
        )
        self.snapshots = snapshots.Snapshots(assignment(folder, 0, 1), Lineage({}, Origin()), True)

    def take(self):
        return self.snapshots.take(self.state, {}, self.step, ())

    def update(self, first=lambda: None):
        """As Megatron's OptimizerCudaGraphWrapper, around a step that begins with `first`."""
        if self.step == WARM_UP:
            self.graph = torch.cuda.CUDAGraph()
            self.graph.capture_begin()
        if self.step <= WARM_UP:
            first()
            for weight in self.weights:
                weight.add_(1)
        if self.step == WARM_UP:
            self.graph.capture_end()
        if self.graph:
            self.graph.replay()
        self.step += 1

    def train(self, steps, waits_in_update=False):
        for _ in range(steps):
            copying = self.take()
            self.counts.add_(1)
            self.gpu.passes()
            if not waits_in_update:
                copying.result()
            self.update(copying.result)
        torch.cuda.synchronize()
        copying.result()

    def loaded(self):
        """The values in the last snapshot."""
        tensors = [*self.weights, self.counts]
        for tensor in tensors:
            tensor.fill_(-1)
        self.snapshots.load(self.state, self.snapshots.latest)
        torch.cuda.synchronize()
        return {value for tensor in tensors for value in tensor.on_host.unique().tolist()}


def alone(function, *arguments):
    # Once, or PyTorch would import it in each fork.
    importlib.import_module("torch.distributed.tensor")
    run_ranks(lambda _: function(*arguments), count=1)


def copy_beside_a_graph(folder):
    trainer = Trainer(folder)
    trainer.train(5)
    assert trainer.loaded() == {4} and trainer.gpu.faults == []
    assert set(trainer.gpu.pinned.values()) > {PIECE} == {max(trainer.gpu.pinned.values())}


def test_a_snapshot_is_whole_beside_passes_and_a_replayed_update(tmp_path):
    alone(copy_beside_a_graph, tmp_path)


def wait_in_the_update(folder):
    trainer = Trainer(folder)
    trainer.train(WARM_UP + 1, waits_in_update=True)
    assert trainer.gpu.faults == []
    trainer.gpu.side_waits = threading.Semaphore(0)
    trainer.train(1, waits_in_update=True)
    assert "written under a queued copy to the host" in trainer.gpu.faults
    with pytest.raises(StateError, match="checksum"):
        trainer.loaded()


def test_a_wait_inside_the_update_tears_the_snapshot_once_a_graph_replays_that(tmp_path):
    alone(wait_in_the_update, tmp_path)


def overtake_the_update(folder):
    gpu_double.Stream.wait_stream = lambda *_: None
    trainer = Trainer(folder)
    trainer.train(2)
    assert any(fault.startswith("read before a queued add_") for fault in trainer.gpu.faults)


def test_a_copy_that_does_not_wait_for_the_last_update_reads_too_early(tmp_path):
    alone(overtake_the_update, tmp_path)


def end_too_soon(folder):
    gpu_double.Stream.synchronize = lambda _: None
    trainer = Trainer(folder)
    trainer.take().result()
    assert "described before its copy has ended" in trainer.gpu.faults
    wait_until(lambda: "freed under queued work" in trainer.gpu.faults)


def test_a_thread_that_does_not_wait_for_its_stream_describes_and_frees_too_early(tmp_path):
    alone(end_too_soon, tmp_path)


def span_pieces(folder):
    trainer = Trainer(folder)
    trainer.train(1)
    for work in (lambda: trainer.train(1), trainer.loaded):
        for each in trainer.snapshots.places._buffers.values():
            each.reserve(1 << 20)
        with mock.patch.object(buffer.Buffer, "pieces", staticmethod(lambda *ends: [ends])):
            work()
        assert set(trainer.gpu.faults) == {"a copy leaves its pinned piece"}
        trainer.gpu.faults.clear()


def test_copies_that_are_not_cut_span_two_pinned_pieces_in_both_directions(tmp_path):
    alone(span_pieces, tmp_path)


def copy_first(folder):
    checksum._BLOCKS_AT_ONCE = checksum._WEIGHTED_AT_ONCE = 64
    trainer = Trainer(folder, elements=1 << 18)
    buffer._PINNED_AT_ONCE, state = 1 << 20, trainer.gpu.allocated
    trainer.train(1)
    kinds = [name for name, _ in itertools.groupby(trainer.gpu.held_back) if name != "wait"]
    assert kinds[0] == "copy to the host" and kinds.count(kinds[0]) == 1 and "sum" in kinds[1]
    # Unbounded, the sums and their weights would take 20 bytes for each of 1,024 blocks.
    assert 0 < trainer.gpu.peak - state < 4096
    wait_until(lambda: trainer.gpu.allocated == state, "the thread to let go of its copies")


def test_the_copy_is_queued_before_the_sums_which_stay_on_the_gpu_in_bounded_memory(tmp_path):
    alone(copy_first, tmp_path)


def fail_half_way(folder, waits):
    trainer = Trainer(folder)
    if not waits:
        gpu_double.Stream.synchronize = lambda _: None
    with mock.patch.object(snapshot_writer.Sums, "of", side_effect=torch.OutOfMemoryError):
        assert isinstance(trainer.take().exception(), torch.OutOfMemoryError)
    trainer.update()
    trainer.gpu.current_stream().run(float("inf"))
    assert ("written under a queued copy to the host" in trainer.gpu.faults) != waits


@pytest.mark.parametrize("waits", [True, False])
def test_a_snapshot_that_fails_leaves_no_copy_under_the_update(waits, tmp_path):
    alone(fail_half_way, tmp_path, waits)


def refuse_to_pin(folder, clears):
    trainer = Trainer(folder)
    trainer.gpu.pinnable = 3 * PIECE
    if not clears:
        torch.ones = lambda *_, **__: None
    with contextlib.redirect_stderr(said := io.StringIO()):
        error = trainer.take().exception()
    assert said.getvalue().count("are not pinned, as CUDA refused with error 2") == 1
    if clears:
        assert not error and trainer.loaded() == {0} and trainer.gpu.faults == []
    else:
        assert "CUDA error 2" in str(error)


@pytest.mark.parametrize("clears", [True, False])
def test_memory_that_cannot_be_pinned_is_named_and_still_serves(clears, tmp_path):
    alone(refuse_to_pin, tmp_path, clears)


def pin_in_a_capture(folder, guarded):
    gpu, graph, thread = Trainer(folder).gpu, torch.cuda.CUDAGraph(), Background("test")
    if not guarded:
        buffer.outside_captures = contextlib.nullcontext
    held = buffer.Buffer(folder / "held.bin", 0)
    for size in (4 * PIECE, 0):
        graph.capture_begin()
        work = thread.submit(lambda size=size: held.resize(size))
        wait_until(lambda work=work: work.done() or captures._changed._waiters)
        assert work.done() != guarded
        graph.capture_end()
        work.result()
        if not guarded:
            assert "pinning during a capture" in gpu.faults
            return
        assert sum(gpu.pinned.values()) == size and gpu.faults == []


@pytest.mark.parametrize("guarded", [True, False])
def test_pinning_and_unpinning_wait_for_the_end_of_a_capture(guarded, tmp_path):
    alone(pin_in_a_capture, tmp_path, guarded)


def capture_in_a_copy(folder, guarded):
    if not guarded:
        snapshot_writer.watch_captures = lambda: None
    trainer = Trainer(folder)
    copying, graph = trainer.take(), torch.cuda.CUDAGraph()
    trainer.gpu.passes()
    graph.capture_begin()
    copying.result()
    graph.capture_end()
    assert ("a wait for a stream during a capture" in trainer.gpu.faults) != guarded


@pytest.mark.parametrize("guarded", [True, False])
def test_a_capture_begins_only_after_a_copy_that_is_under_way(guarded, tmp_path):
    alone(capture_in_a_copy, tmp_path, guarded)


def fail_to_capture(folder):
    gpu_double.Graph.capture_begin = mock.Mock(side_effect=RuntimeError)
    trainer = Trainer(folder)
    with pytest.raises(RuntimeError):
        torch.cuda.CUDAGraph().capture_begin()
    trainer.take().result(gpu_double.PATIENCE_SECONDS)


def test_a_capture_that_cannot_begin_holds_nothing_up(tmp_path):
    alone(fail_to_capture, tmp_path)
