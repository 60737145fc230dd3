"""Between the ranks of one node, through files in memory. An offer outlives its process."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import torch

from megatron_patches.state.routing import Transfer
from megatron_patches.state.shards import Shard, ShardSet
from megatron_patches.state.transports.interface import CHUNK_BYTES, in_chunks


class MemoryFolder:
    def __init__(self, folder: Path, rank: int, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._folder, self._rank, self._chunk_bytes = folder, rank, chunk_bytes
        self._content, self._index = folder / f"{rank}.bin", folder / f"{rank}.json"

    def offer(self, shards: ShardSet) -> None:
        """Raises OSError where there is no room."""
        self._folder.mkdir(exist_ok=True)
        index = []
        # Plain writes: a full tmpfs gives them an error, where it would kill a mapping's user.
        with self._content.open("wb") as file:
            for span in shards.spans():
                index.append((*span, file.tell()))
                for chunk in in_chunks(span, self._chunk_bytes):
                    file.write(shards.read(chunk).cpu().numpy().data)
        self._index.write_text(json.dumps(index))

    def withdraw(self) -> None:
        for path in (self._index, self._content):
            path.unlink(missing_ok=True)

    @functools.cached_property
    def offers(self) -> dict[int, ShardSet]:
        """By the rank that made each. They are mapped, and not read."""
        return {int(index.stem): _mapped(index) for index in sorted(self._folder.glob("*.json"))}

    def fetch(self, transfers: Sequence[Transfer], into: ShardSet) -> None:
        for sender, receiver, span in transfers:
            if receiver == self._rank:
                into.write(span, self.offers[sender].read(span))


def _mapped(index: Path) -> ShardSet:
    path = index.with_suffix(".bin")
    content = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    return ShardSet(
        Shard(name, start, content[offset : offset + end - start])
        for name, start, end, offset in json.loads(index.read_text())
    )
