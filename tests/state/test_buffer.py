import errno
import os
import threading
import weakref
from unittest import mock

import psutil
import pytest
import torch

from failslow.protocol.snapshots import Part
from failslow.storage import snapshots as files
from failslow.system.background import Background
from megatron_patches.state import buffer, checksum
from megatron_patches.state.shards import Shard
from tests.harness import wait_until

PIECE = 1 << 16


@pytest.fixture
def held(tmp_path, monkeypatch):
    monkeypatch.setattr(buffer, "_FILLED_AT_ONCE", PIECE)
    held = buffer.Buffer(tmp_path / "own.bin")
    held.reserve(3 * PIECE)
    held.content.fill_(7)
    files.describe(held.path, Part(snapshot=(1, 1), rank=0, world_size=1, size=2 * PIECE))
    return held


@pytest.mark.parametrize("advice", [buffer._MADV_POPULATE_READ, -1], ids=["new", "old kernel"])
def test_memory_is_taken_in_pieces_and_is_there_before_it_is_used(held, advice, monkeypatch):
    monkeypatch.setattr(buffer, "_MADV_POPULATE_READ", advice)
    with mock.patch.object(os, "posix_fallocate", wraps=os.posix_fallocate) as allocate:
        held.reserve(8 * PIECE + 1)
    assert [call.args[2] for call in allocate.call_args_list] == [PIECE] * 5 + [1]
    (mapped,) = (each for each in psutil.Process().memory_maps() if each.path == str(held.path))
    assert mapped.rss == mapped.size > 8 * PIECE
    assert held.content[: 3 * PIECE].eq(7).all()


def test_it_shrinks_in_pieces_and_a_part_that_is_cut_never_comes_back(held):
    held.resize(9 * PIECE)
    with mock.patch.object(os, "ftruncate", wraps=os.ftruncate) as truncate:
        held.resize(2 * PIECE)
    assert [call.args[1] // PIECE for call in truncate.call_args_list] == [8, 7, 6, 5, 4, 3, 2]
    assert held.path.stat().st_size == len(held.content) == 2 * PIECE
    assert files.read_part(held.path) and held.content.eq(7).all()
    held.resize(PIECE + 1)
    held.resize(3 * PIECE)
    assert not files.read_part(held.path)
    held.resize(0)
    assert not held.path.exists() and not len(held.content)


def test_only_resizing_cuts_the_file_of_earlier_workers(held):
    later = buffer.Buffer(held.path)
    later.reserve(PIECE)
    assert files.read_part(held.path)
    later.resize(PIECE)
    assert held.path.stat().st_size == PIECE


def test_memory_that_runs_out_half_way_is_given_back(held):
    def allocate(descriptor, start, length, real=os.posix_fallocate):
        if start >= 5 * PIECE:
            raise OSError(errno.ENOSPC, "full")
        real(descriptor, start, length)

    with mock.patch.object(os, "posix_fallocate", allocate), pytest.raises(OSError, match="full"):
        held.resize(9 * PIECE)
    assert held.path.stat().st_size == len(held.content) == 3 * PIECE and held.content.eq(7).all()


def test_an_idle_thread_keeps_nothing_of_its_last_job():
    job = threading.Event()
    alive, thread = weakref.ref(job), Background("test")
    thread.submit(job.set).result()
    del job
    wait_until(lambda: alive() is None, "the job to be let go", 30)


@pytest.mark.parametrize("at_once", [1, 1 << 18])
def test_the_checksum_is_that_of_stored_snapshots(at_once, monkeypatch):
    monkeypatch.setattr(checksum, "_WEIGHTED_AT_ONCE", at_once)
    values = torch.arange(-9000, 9000) * 7919
    kinds = (torch.float32, torch.bfloat16, torch.uint8, torch.int64)
    shards = [Shard(str(kind), 1234, values.to(kind)) for kind in kinds]
    # By the code of da457cd.
    assert checksum.checksum(shards) == 1433276181
