"""Records Gloo calls as the NCCL probe records NCCL's, so that a CPU job can be watched too.

The methods of ProcessGroup and Work are wrapped, because Megatron binds the functions of
torch.distributed at import and P2POp compares them by identity. An operation's time is the time
that its caller was blocked: in issuing it, and in its first wait.
"""

import contextlib
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic_ns
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist

from failslow.probe.format import LaneKind, Membership, Op
from failslow.probe.writer import ENTERED, FINISHED, ISSUED, RingWriter, spare_counters
from megatron_patches.distributed.collectives import this_thread
from megatron_patches.patching.functions import as_method

Wire = Callable[[tuple[int, ...], int], None]

# Each operation's methods (torch versions differ in which exist), and the argument whose size
# counts: one rank's share, as with NCCL.
METHODS = {
    (Op.ALL_REDUCE, 0): "allreduce allreduce_coalesced",
    (Op.BROADCAST, 0): "broadcast",
    (Op.REDUCE, 0): "reduce",
    (Op.ALL_GATHER, 1): "allgather allgather_coalesced allgather_into_tensor_coalesced "
    "_allgather_base all_gather_single all_gather_single_coalesced",
    (Op.REDUCE_SCATTER, 0): "reduce_scatter reduce_scatter_tensor_coalesced "
    "_reduce_scatter_base reduce_scatter_single reduce_scatter_single_coalesced",
    (Op.ALL_TO_ALL, 1): "alltoall alltoall_base all_to_all_single",
    (Op.GATHER, 1): "gather gather_single",
    (Op.SCATTER, 0): "scatter",
    (Op.BARRIER, None): "barrier",
    (Op.SEND, 0): "send",
    (Op.RECV, 0): "recv recv_anysource",
}
_LANE_OF = {Op.SEND: LaneKind.SEND, Op.RECV: LaneKind.RECV}
# A small group is published whole, so that it is known even if a member never calls it.
_SMALL_GROUP = 32
_UNCOUNTED = spare_counters()


class _Group:
    def __init__(self, group: Any, devices: set[str]) -> None:
        self.devices = devices
        self.ranks = tuple(dist.get_process_group_ranks(group))
        digest = hashlib.blake2b(repr((group.group_name, self.ranks)).encode(), digest_size=8)
        self.id = int.from_bytes(digest.digest(), "little")
        self.me = Membership(self.id, group.rank(), len(self.ranks), self.ranks[group.rank()])


# An operation that has been issued: its group, op, peer, bytes, lane (None if it is unrecorded),
# sequence number, start, and the time that issuing it took.
_Call = tuple[_Group, Op, int | None, int, memoryview | None, int, int, int]


class _Probe:
    def __init__(self) -> None:
        self.on = True
        self.blocked_ns = 0
        self.wire: Wire | None = None
        # Keyed by weak references whose callback is `pop`. A WeakKeyDictionary does the same in
        # Python code, at a cost that shows in a step of many calls.
        self.calls: dict[ref[Any], _Call] = {}
        self._groups: dict[ref[Any], _Group | None] = {}
        # Re-entrant, because a signal handler may communicate.
        self._lock = threading.RLock()
        self._lanes: dict[tuple[int, int, int], memoryview] = {}
        self._ring: RingWriter | None = None
        self._ring_tried = False

    def fail(self, error: Exception) -> None:
        if self.on:
            self.on = False
            _notice(f"Gloo calls are no longer recorded, and training goes on: {error!r}")

    def after_fork(self) -> None:
        """The parent's ring is not the child's to write. A child of an unused probe starts anew."""
        self._lock = threading.RLock()
        self.on = self.on and not self._ring_tried

    def group(self, group: Any) -> _Group | None:
        """None for a group that has no peers or no Gloo."""
        try:
            return self._groups[ref(group)]
        except KeyError:
            described = self._groups[ref(group, self._groups.pop)] = _describe(group)
            return described

    def count(self, group: _Group, kind: LaneKind, peer: int) -> tuple[memoryview, int]:
        """Counts a call as issued, and returns its lane and its number there."""
        with self._lock:
            lane = self._lanes.get((group.id, kind, peer))
            if lane is None:
                lane = self._lanes[group.id, kind, peer] = self._add_lane(group, kind, peer)
            lane[ISSUED] = sequence = lane[ISSUED] + 1
        return lane, sequence

    def issue(
        self, group: Any, op: Op, kind: LaneKind, tensors: Any, peer: int | None, start_ns: int
    ) -> _Call | None:
        """None if the call is not Gloo's. `peer` is None for a receive from anyone."""
        described = self.group(group)
        if described is None:
            return None
        nbytes, device = _measure(tensors)
        if device not in described.devices:
            return None
        lane, sequence = None, 0
        if not this_thread.unrecorded:
            lane, sequence = (_UNCOUNTED, 0) if peer is None else self.count(described, kind, peer)
        return described, op, peer, nbytes, lane, sequence, start_ns, monotonic_ns() - start_ns

    def enter(self, lane: memoryview) -> None:
        with self._lock:
            lane[ENTERED] += 1

    def complete(self, call: _Call, work: Any, waited_from_ns: int) -> None:
        group, op, peer, nbytes, lane, sequence, start_ns, issue_ns = call
        if peer is None:
            peer = work._source_rank()
            if lane is not None:
                lane, sequence = self.count(group, LaneKind.RECV, peer)
                self.enter(lane)
        if self.wire is not None:
            self._cross_wire(self.wire, group, op, peer, nbytes)
        if lane is not None:
            end_ns = monotonic_ns()
            blocked_ns = issue_ns + end_ns - waited_from_ns
            with self._lock:
                lane[FINISHED] += 1
                self.blocked_ns += blocked_ns
                if ring := self._ring:
                    ring.push(group.id, sequence, nbytes, start_ns, end_ns, blocked_ns, peer, op)

    def abandon(self, lane: memoryview, waited_from_ns: int) -> None:
        """The wait raised, so the rank is no longer in it."""
        with self._lock:
            lane[FINISHED] += 1
            self.blocked_ns += monotonic_ns() - waited_from_ns

    def _cross_wire(self, wire: Wire, group: _Group, op: Op, peer: int, nbytes: int) -> None:
        ranks = group.ranks
        if peer >= 0:
            ranks = (group.me.rank, ranks[peer]) if op == Op.SEND else (ranks[peer], group.me.rank)
        try:
            wire(ranks, nbytes)
        except Exception as error:
            self.wire = None
            _notice(f"the wire hook is no longer called, and training goes on: {error!r}")

    def _add_lane(self, group: _Group, kind: LaneKind, peer: int) -> memoryview:
        if not self._ring_tried:
            self._ring_tried = True
            self._ring = _open_ring(group.me.rank)
        if self._ring is None:
            return spare_counters()
        is_new = all(identity != group.id for identity, _, _ in self._lanes)
        if is_new and len(group.ranks) <= _SMALL_GROUP:
            for place, rank in enumerate(group.ranks):
                self._ring.add_lane(group.me._replace(group_rank=place, rank=rank), LaneKind.MEMBER)
        return self._ring.add_lane(group.me, kind, peer)


_probe = _Probe()
_installed = False


def install() -> None:
    """Start recording. It may be called again, and before any process group exists."""
    global _installed
    if _installed or not dist.is_available():
        return
    _installed = True
    try:
        for (op, sized), names in METHODS.items():
            for name in names.split():
                if hasattr(dist.ProcessGroup, name):
                    _replace(dist.ProcessGroup, name, _issuing(name, op, sized))
        _replace(dist.Work, "wait", _waiting(dist.Work.wait))
        os.register_at_fork(after_in_child=_probe.after_fork)
    except Exception as error:
        _probe.fail(error)


def blocked_ns() -> int:
    """The time for which this process has been blocked in recorded calls so far."""
    return _probe.blocked_ns


def enter_collective(group: Any, nbytes: int, op: Op = Op.ALL_REDUCE) -> Callable[[], None]:
    """This rank now waits in a collective that C++ code made. Call the result when that is over.

    `group` None is the default group.
    """
    call = None
    try:
        described = _probe.group(dist.group.WORLD if group is None else group)
        if described and _probe.on and not this_thread.unrecorded:
            lane, sequence = _probe.count(described, LaneKind.COLLECTIVE, -1)
            _probe.enter(lane)
            call = (described, op, -1, nbytes, lane, sequence, monotonic_ns(), 0)
    except Exception as error:
        _probe.fail(error)

    def leave() -> None:
        try:
            if call:
                _probe.complete(call, None, call[6])
        except Exception as error:
            _probe.fail(error)

    return leave


def set_wire(hook: Wire | None) -> None:
    """Call `hook(global_ranks, nbytes)` as each operation completes, inside its measured time.

    The ranks are the sender and the receiver, or all members for a collective.
    """
    _probe.wire = hook


def _issuing(name: str, op: Op, sized: int | None) -> Callable[..., Any]:
    original = getattr(dist.ProcessGroup, name)
    kind = _LANE_OF.get(op, LaneKind.COLLECTIVE)
    has_peer = name in ("send", "recv")
    no_peer = None if name == "recv_anysource" else -1

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        start_ns = monotonic_ns()
        work = original(self, *args, **kwargs)
        if _probe.on and work is not None:
            try:
                given = (*args, *kwargs.values()) if kwargs else args
                tensors = given[sized] if sized is not None else given[0] if given else None
                peer = _peer(args, kwargs) if has_peer else no_peer
                if call := _probe.issue(self, op, kind, tensors, peer, start_ns):
                    _probe.calls[ref(work, _probe.calls.pop)] = call
            except Exception as error:
                _probe.fail(error)
        return work

    return method


def _waiting(original: Callable[..., Any]) -> Callable[..., Any]:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = None
        try:
            if _probe.on and (call := _probe.calls.pop(ref(self), None)) and call[4] is not None:
                _probe.enter(call[4])
        except Exception as error:
            _probe.fail(error)
        if call is None:
            return original(self, *args, **kwargs)
        start_ns = monotonic_ns()
        try:
            result = original(self, *args, **kwargs)
        except BaseException:
            if call[4] is not None:
                _probe.abandon(call[4], start_ns)
            raise
        try:
            _probe.complete(call, self, start_ns)
        except Exception as error:
            _probe.fail(error)
        return result

    return wait


def _replace(owner: type, name: str, method: Callable[..., Any]) -> None:
    setattr(owner, name, functools.wraps(getattr(owner, name))(as_method(method, name)))


def _peer(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return int(
        args[1] if len(args) > 1 else kwargs["srcRank" if "srcRank" in kwargs else "dstRank"]
    )


def _measure(argument: Any) -> tuple[int, str]:
    """The bytes in a tensor or in nested lists of them, and the type of their device."""
    if type(argument) is list and len(argument) == 1:
        argument = argument[0]
    if isinstance(argument, torch.Tensor):
        return argument.numel() * argument.itemsize, "cpu" if argument.is_cpu else "cuda"
    if isinstance(argument, list | tuple):
        parts = [_measure(item) for item in argument]
        return sum(nbytes for nbytes, _ in parts), parts[0][1] if parts else "cpu"
    # A barrier has only its options.
    return 0, getattr(getattr(argument, "device", None), "type", "cpu")


def _describe(group: Any) -> _Group | None:
    try:
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        devices = {device for device, backend in backends.items() if backend == "gloo"}
        return _Group(group, devices) if devices and group.size() > 1 else None
    except (ValueError, KeyError):  # It was made by hand, and torch.distributed does not know it.
        return None


def _open_ring(rank: int) -> RingWriter | None:
    directory = os.environ.get("NCCLPROBE_RING_DIR")
    try:
        return RingWriter(Path(directory), rank) if directory else None
    except OSError as error:
        _notice(f"Gloo calls are not recorded: cannot make a ring in {directory}: {error.strerror}")
        return None


def _notice(message: str) -> None:
    line = f"ncclprobe rank {os.environ.get('RANK', '?')} pid {os.getpid()}: {message}\n"
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(line)
    with contextlib.suppress(OSError, KeyError), open(os.environ["NCCLPROBE_LOG_PATH"], "a") as log:
        log.write(line)
