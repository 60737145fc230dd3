"""A GPU whose streams run their work as late as the waits allow, and note every missing wait.

Its tensors have their bytes on the host. `Gpu()` changes PyTorch for good: make it in a fork, in
the thread that plays the trainer. Another thread's wait for a stream gets half of the work done,
and the rest only once the trainer waits too, as for a copy that outlasts the passes.
"""

import collections
import contextlib
import itertools
import threading

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from failslow.storage import snapshots as files

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
NO_MEMORY, NOT_REGISTERED, CAPTURING = 2, 713, 900
PATIENCE_SECONDS = 120
Work = collections.namedtuple("Work", "number name run reads writes")
gpu = None


class Allocation:
    """Lives as long as any view of it. Queued work knows it only by number, as on a GPU."""

    def __init__(self, size):
        self.number, self._size, self._stream = next(gpu.numbers), size, gpu.current_stream()
        gpu.allocated += size
        gpu.peak = max(gpu.peak, gpu.allocated)

    def __del__(self):
        gpu.allocated -= self._size
        if any(self.number in w.reads | w.writes for w in gpu.queued(apart_from=self._stream)):
            gpu.faults.append("freed under queued work")


class DeviceTensor(torch.Tensor):
    is_cuda, device = True, CUDA
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, data, allocation=None):
        tensor = cls._make_wrapper_subclass(cls, data.shape, data.stride(), dtype=data.dtype)
        tensor.on_host, tensor.allocation = data, allocation or Allocation(data.nbytes)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, _, args, kwargs=None):
        kwargs = kwargs or {}
        plain = tree_map_only(cls, lambda each: each.on_host, args)
        if function.is_view:
            return cls(function(*plain, **kwargs), args[0].allocation)
        used = {each.allocation.number for each in tree_leaves(args) if isinstance(each, cls)}
        if function is aten._local_scalar_dense.default:
            gpu.current_stream().synchronize()
            return function(*plain)
        if function is aten.copy_.default and not all(isinstance(t, cls) for t in args[:2]):
            return gpu.copy(*args[:2], plain[:2], used, non_blocking=any(args[2:]))
        if function._schema.is_mutable:
            result, run = args[0], lambda: function(*plain, **kwargs)
        else:
            # Run now only for the result's shape. Its values come when the stream gets there.
            made = torch.zeros_like(function(*plain, **kwargs))
            result, run = cls(made), lambda: made.copy_(function(*plain, **kwargs))
        gpu.launch(function.__name__, run, used, {result.allocation.number})
        return result


class Stream:
    def __init__(self):
        self.work = collections.deque()
        gpu.streams.append(self)

    def wait_event(self, event):
        stream, number = event.place
        gpu.launch("wait", lambda: stream.run(number), set(), set(), self)

    def wait_stream(self, stream):
        self.wait_event(Event().record(stream))

    def synchronize(self):
        gpu.forbid_in_capture("a wait for a stream")
        if threading.current_thread() is not gpu.trainer and self.work:
            gpu.held_back = [work.name for work in self.work]
            copies = [work.number for work in self.work if work.name == "copy to the host"]
            self.run(copies[len(copies) // 2] if copies else 0)
            gpu.side_waits.release()
            gpu.await_trainer()
            gpu.forbid_in_capture("a wait for a stream")
        self.run(next(gpu.numbers))

    def run(self, until):
        with gpu.lock:
            while self.work and self.work[0].number < until:
                work = self.work.popleft()
                for other in gpu.queued(apart_from=self):
                    if other.number < work.number and work.writes & (other.reads | other.writes):
                        gpu.faults.append(f"written under a queued {other.name}")
                    elif other.number < work.number and work.reads & other.writes:
                        gpu.faults.append(f"read before a queued {other.name}")
                work.run()


class Event:
    def record(self, stream=None):
        self.place = stream or gpu.current_stream(), next(gpu.numbers)
        return self


class Graph:
    """A replay calls none of the Python that was captured."""

    def capture_begin(self):
        self.work, gpu.capture = [], self

    def capture_end(self):
        gpu.capture = None

    def replay(self):
        for work in self.work:
            gpu.launch(*work[1:])


class Gpu:
    def __init__(self):
        global gpu
        gpu = self
        self.faults, self.streams, self.held_back = [], [], []
        self.pinned, self.pinnable = {}, float("inf")
        """The size of each piece by its address, and how many bytes the driver allows in all."""
        self.allocated = self.peak = 0
        self.capture, self.trainer = None, threading.current_thread()
        self.numbers, self.lock, self._own = (
            itertools.count(1),
            threading.RLock(),
            threading.local(),
        )
        self.side_waits = threading.Semaphore(0)
        self._trainer_waits, self._in_passes = threading.Event(), False
        self._default = Stream()
        self._patch()

    def queued(self, apart_from=None):
        return [work for each in self.streams if each is not apart_from for work in list(each.work)]

    def current_stream(self, _=None):
        return getattr(self._own, "stream", self._default)

    def launch(self, name, run, reads, writes, stream=None):
        if error := vars(self._own).pop("error", 0):
            raise RuntimeError(f"CUDA error {error}")
        work = Work(next(self.numbers), name, run, reads, writes)
        if self.capture and threading.current_thread() is self.trainer:
            self.capture.work.append(work)
        else:
            self.forbid_in_capture("a launch")
            (stream or self.current_stream()).work.append(work)

    def copy(self, target, source, plain, used, non_blocking):
        """Between the device and the host. Only one with pinned memory can be left to run."""
        down = isinstance(source, DeviceTensor)
        host = target if down else source
        start, end = host.data_ptr(), host.data_ptr() + host.nbytes
        pieces = [(a, a + size) for a, size in self.pinned.items() if a < end and start < a + size]
        if any(start < first or last < end for first, last in pieces):
            self.faults.append("a copy leaves its pinned piece")
        name = f"copy to the {'host' if down else 'device'}"
        self.launch(name, lambda: plain[0].copy_(plain[1]), used, set() if down else used)
        if not (pieces and non_blocking):
            self.current_stream().run(next(self.numbers))
        return target

    def forbid_in_capture(self, what):
        if self.capture:
            self.faults.append(f"{what} during a capture")
        return bool(self.capture)

    def await_trainer(self):
        assert self._trainer_waits.wait(PATIENCE_SECONDS)

    def passes(self):
        """For the trainer: busy until another thread waits for a stream."""
        self._in_passes = True
        try:
            assert self.side_waits.acquire(timeout=PATIENCE_SECONDS)
        finally:
            self._in_passes = False

    def cudaHostRegister(self, address, size, _flags):
        if self.forbid_in_capture("pinning"):
            return self._refuse(CAPTURING)
        if sum(self.pinned.values()) + size > self.pinnable:
            return self._refuse(NO_MEMORY)
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        if self.forbid_in_capture("unpinning"):
            return self._refuse(CAPTURING)
        return 0 if self.pinned.pop(address, None) else self._refuse(NOT_REGISTERED)

    def _refuse(self, error):
        """The thread's next launch raises it."""
        self._own.error = error
        return error

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self._own.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._own.stream = before

    def _patch(self):
        cuda, describe, wait = torch.cuda, files.describe, threading.Condition.wait
        cuda.Stream, cuda.Event, cuda.CUDAGraph = Stream, Event, Graph
        cuda.current_stream, cuda.stream = self.current_stream, self._on_stream
        cuda.cudart, cuda.device = lambda: self, lambda _: contextlib.nullcontext()
        cuda.synchronize = lambda: self._default.synchronize()
        for name in ("ones", "arange"):
            setattr(torch, name, self._on_device(getattr(torch, name)))

        def checked_describe(*args):
            if any(work.name == "copy to the host" for work in self.queued()):
                self.faults.append("described before its copy has ended")
            describe(*args)

        def watched_wait(condition, timeout=None):
            # Futures, events and the like all wait here.
            if threading.current_thread() is not self.trainer or self._in_passes:
                return wait(condition, timeout)
            self._trainer_waits.set()
            try:
                return wait(condition, timeout)
            finally:
                self._trainer_waits.clear()

        files.describe, threading.Condition.wait = checked_describe, watched_wait

    def _on_device(self, factory):
        def make(*args, device=None, **kwargs):
            if device not in ("cuda", CUDA):
                return factory(*args, device=device, **kwargs)
            values = factory(*args, **kwargs)
            made = torch.zeros_like(values)
            tensor = DeviceTensor(made)
            self.launch("fill", lambda: made.copy_(values), set(), {tensor.allocation.number})
            return tensor

        return make
