"""Pass training state from one generation to the next through memory.

Each old rank leaves its pieces in its node's memory folder. A new rank takes what it can from
there, and gets the rest from a rank on the node that has it, over the job's own process group.
"""

import io
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from failslow.protocol.worker_messages import handover_mark
from failslow.storage.files import write_atomically
from megatron_patches.distributed.collectives import (
    exchange_device,
    on_any_rank,
    transfer,
    unrecorded,
)
from megatron_patches.runtime.channel import StateError, get_channel
from megatron_patches.state.training_state import Piece, TrainingState

# Bounds the memory that a transfer needs beside the state itself.
_CHUNK_BYTES = 64 << 20


class _Span(NamedTuple):
    """A range of bytes of a named tensor."""

    name: str
    start: int
    end: int

    def without(self, parts: Sequence["_Span"]) -> Iterator["_Span"]:
        """What is left of this span. The parts lie within it, in order."""
        position = self.start
        for part in (*parts, self._replace(start=self.end)):
            if part.start > position:
                yield _Span(self.name, position, part.start)
            position = part.end


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1).view(torch.uint8)


def _span_of(piece: Piece) -> _Span:
    start = piece.start * piece.tensor.element_size()
    return _Span(piece.name, start, start + piece.tensor.nbytes)


def hand_over(folder: Path, state: TrainingState, progress: dict[str, Any], step: int = 0) -> bool:
    """Leave this rank's state in `folder`. False on all ranks if any had no room.

    `progress` is the trainer's own small state: tensors and plain values.
    """
    rank = dist.get_rank()
    packed = io.BytesIO()
    torch.save({"progress": progress, "scalars": state.scalars()}, packed)
    own = Piece(f"rank{rank}", 0, torch.frombuffer(packed.getbuffer(), dtype=torch.uint8))
    index = []
    try:
        folder.mkdir(exist_ok=True)
        # Plain writes: a full tmpfs gives them an error, where it would kill a mapping's user.
        with (folder / f"{rank}.bin").open("wb") as file:
            for piece in (own, *state.pieces()):
                index.append((*_span_of(piece), file.tell()))
                for chunk in _as_bytes(piece.tensor.contiguous()).split(_CHUNK_BYTES):
                    file.write(chunk.cpu().numpy().data)
        (folder / f"{rank}.json").write_text(json.dumps(index))
        write_atomically(handover_mark(folder, rank), str(step), durable=False)
        failed = False
    except OSError:
        failed = True
    if not on_any_rank(failed):
        return True
    for path in (handover_mark(folder, rank), folder / f"{rank}.json", folder / f"{rank}.bin"):
        path.unlink(missing_ok=True)
    return False


class LocalShards:
    """What the old generation left on this node."""

    def __init__(self, folder: Path) -> None:
        self._stored: dict[str, list[tuple[_Span, torch.Tensor]]] = defaultdict(list)
        for index in folder.glob("*.json"):
            path = index.with_suffix(".bin")
            content = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
            for name, start, end, offset in json.loads(index.read_text()):
                data = content[offset : offset + end - start]
                self._stored[name].append((_Span(name, start, end), data))

    def parts_of(self, wanted: _Span) -> list[_Span]:
        return _cover(wanted, [span for span, _ in self._stored.get(wanted.name, ())])

    def read(self, part: _Span) -> torch.Tensor:
        return next(
            data[part.start - span.start : part.end - span.start]
            for span, data in self._stored[part.name]
            if span.start <= part.start and part.end <= span.end
        )


def _cover(wanted: _Span, available: Sequence[_Span]) -> list[_Span]:
    """Parts of `wanted` that do not overlap, each within one available span."""
    parts, position = [], wanted.start
    for span in sorted(available):
        start, end = max(position, span.start), min(wanted.end, span.end)
        if start < end:
            parts.append(_Span(wanted.name, start, end))
            position = end
    return parts


def take_over(folder: Path, state: TrainingState) -> dict[str, Any]:
    """Fill `state` from what the old generation left, and return its `progress`."""
    local = LocalShards(folder)
    # The length of the rank's own record is not known ahead, so it is gathered apart.
    own_name = f"rank{dist.get_rank()}"
    own_chunks: list[torch.Tensor] = []
    targets = {piece.name: (_span_of(piece), _as_bytes(piece.tensor)) for piece in state.pieces()}

    def store(part: _Span, data: torch.Tensor) -> None:
        if part.name == own_name:
            own_chunks.append(data.cpu())
        else:
            whole, target = targets[part.name]
            target[part.start - whole.start : part.end - whole.start].copy_(data)

    missing: list[_Span] = []
    for wanted in (_Span(own_name, 0, 1 << 62), *(span for span, _ in targets.values())):
        parts = local.parts_of(wanted)
        for part in parts:
            store(part, local.read(part))
        if wanted.name != own_name or not parts:
            missing += wanted.without(parts)

    if on_any_rank(bool(missing)):
        received: dict[str, list[_Span]] = defaultdict(list)
        with unrecorded():
            for part, data in _exchange(local, missing):
                store(part, data)
                received[part.name].append(part)
        missing = [
            gap
            for span in missing
            for gap in span.without(_cover(span, received[span.name]))
            if span.name != own_name or not own_chunks
        ]
    if missing:
        raise StateError(f"The state in memory lacks {missing[0].name}")
    packed = io.BytesIO(torch.cat(own_chunks).numpy().tobytes())
    own = torch.load(packed, weights_only=True, map_location="cpu")
    state.restore_scalars(own["scalars"])
    return own["progress"]


def _exchange(local: LocalShards, missing: list[_Span]) -> Iterator[tuple[_Span, torch.Tensor]]:
    """Send what other ranks miss, and yield what arrives for this one."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), exchange_device()
    wishes: list[Any] = [None] * size
    dist.all_gather_object(wishes, missing)
    # A node's ranks see the same folder, so they share out the receivers.
    assignment = get_channel().assignment
    local_rank, local_size = assignment.place_on_node(rank), assignment.job.nproc_per_node
    served = {
        receiver: [part for wish in wishes[receiver] for part in local.parts_of(wish)]
        for receiver in range(local_rank, size, local_size)
    }
    # Each receiver hears only of the offers made to it, and then says which it takes.
    offers = _all_to_all(served, size)
    taken: dict[int, list[_Span]] = defaultdict(list)
    by_name: dict[str, dict[_Span, int]] = defaultdict(dict)
    for sender in sorted(offers, key=lambda sender: -abs(sender - rank)):
        for part in offers[sender]:
            by_name[part.name][part] = sender
    for wish in missing:
        senders = by_name[wish.name]
        for part in _cover(wish, list(senders)):
            holder = next(s for s in senders if s.start <= part.start and part.end <= s.end)
            taken[senders[holder]].append(part)
    orders = _all_to_all(taken, size)

    # All ranks go through the pairs in one order, so no two can wait for each other.
    transfers = [(sender, rank, parts) for sender, parts in taken.items()]
    transfers += [(rank, receiver, parts) for receiver, parts in orders.items()]
    for sender, receiver, parts in sorted(transfers):
        for part in parts:
            for start in range(part.start, part.end, _CHUNK_BYTES):
                chunk = _Span(part.name, start, min(part.end, start + _CHUNK_BYTES))
                if sender == rank:
                    transfer(dist.isend, local.read(chunk).to(device), receiver)
                else:
                    data = torch.empty(chunk.end - start, dtype=torch.uint8, device=device)
                    transfer(dist.irecv, data, sender)
                    yield chunk, data


def _all_to_all(outgoing: dict[int, list[_Span]], size: int) -> dict[int, list[_Span]]:
    """Lists of spans by receiver go out; the non-empty ones come back by sender."""
    device = exchange_device()
    texts = [json.dumps(outgoing[r]).encode() if outgoing.get(r) else b"" for r in range(size)]
    lengths = [len(text) for text in texts]
    incoming_lengths = torch.empty(size, dtype=torch.int64, device=device)
    dist.all_to_all_single(incoming_lengths, torch.tensor(lengths, device=device))
    incoming = incoming_lengths.tolist()
    received = torch.empty(sum(incoming), dtype=torch.uint8, device=device)
    sent = torch.tensor(list(b"".join(texts)), dtype=torch.uint8, device=device)
    dist.all_to_all_single(received, sent, incoming, lengths)
    return {
        sender: [_Span(*span) for span in json.loads(text.numpy().tobytes())]
        for sender, text in enumerate(received.cpu().split(incoming))
        if len(text)
    }
