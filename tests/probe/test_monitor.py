import json
import os
import random

import numpy as np
import pytest

from failslow.measure.step import TRAFFIC_ROW, Clock
from failslow.probe.format import HEADER_BYTES, RECORD, LaneKind, Membership, Op, Word, file_bytes
from failslow.probe.monitor import CallMonitor
from failslow.probe.writer import RingWriter

WIDE = 2**64 - 5
NOW = 10**15


def push(ring, end_ns=1, nbytes=8, ms=1, communicator=WIDE, peer=-1):
    op = Op.ALL_REDUCE if peer < 0 else Op.SEND
    ring.push(communicator, 0, nbytes, 0, end_ns, int(ms * 1e6), peer, op)


def use_everything(monitor):
    monitor.set_device_timing(True)
    json.dumps([monitor.new_memberships(), monitor.positions()])
    return monitor.calls_seen(), monitor.dropped(), len(monitor.take(0, NOW))


def test_rows_sum_each_route_and_keep_the_quickest_of_the_largest_calls(tmp_path):
    ring = RingWriter(tmp_path, 3)
    push(ring, nbytes=4, ms=0.5)
    push(ring, nbytes=100, ms=9)
    push(ring, nbytes=7, ms=2, peer=1)
    push(ring, nbytes=100, ms=6)
    push(ring, nbytes=1, ms=3, communicator=2)
    push(RingWriter(tmp_path, 4))
    rows = CallMonitor(tmp_path).take(3, NOW)
    assert rows.dtype == TRAFFIC_ROW
    assert rows.tolist() == [
        (3, 2, -1, Clock.BLOCKING, 1, 1, 3, 3),
        (3, WIDE, -1, Clock.BLOCKING, 3, 204, 15.5, 6),
        (3, WIDE, 1, Clock.BLOCKING, 1, 7, 2, 2),
    ]


def test_each_call_is_taken_once_and_not_before_its_time(tmp_path):
    monitor = CallMonitor(tmp_path)
    assert len(monitor.take(0, NOW)) == 0
    ring = RingWriter(tmp_path, 0, records=8)
    for base in range(0, 500, 100):  # Several times round the ring.
        for offset in (10, 20, 30, 40, 50):
            push(ring, base + offset)
        assert monitor.take(0, base + 30)["calls"].tolist() == [3]
        push(ring, base + 25)
        assert monitor.take(0, base + 99)["calls"].tolist() == [3]
    assert (monitor.calls_seen(), monitor.dropped()) == (30, 0)


def test_a_step_longer_than_the_ring_loses_nothing_while_it_is_polled(tmp_path):
    ring, monitor = RingWriter(tmp_path, 0, records=16), CallMonitor(tmp_path)
    for count in range(1, 101):
        push(ring)
        assert count % 10 or monitor.calls_seen() == count
    for _ in range(20):
        push(ring)
    assert (monitor.take(0, NOW)["calls"].sum(), monitor.dropped()) == (116, 4)


def test_a_record_that_is_still_being_written_is_left_for_later(tmp_path):
    ring, monitor = RingWriter(tmp_path, 0, lanes=0), CallMonitor(tmp_path)
    for _ in range(3):
        push(ring)
    (path,) = tmp_path.iterdir()
    commits = np.memmap(path, RECORD, offset=HEADER_BYTES)["commit"]
    commits[1] = 0
    assert monitor.take(0, NOW)["calls"].tolist() == [1]
    commits[1] = 2
    assert monitor.take(0, NOW)["calls"].tolist() == [2]


def test_each_membership_is_reported_once(tmp_path):
    ring, monitor = RingWriter(tmp_path, 6), CallMonitor(tmp_path)
    first, second = Membership(WIDE, 1, 2, 6), Membership(9, 0, 4, 6)
    ring.add_lane(first, LaneKind.COLLECTIVE)
    assert monitor.new_memberships() == [first]
    ring.add_lane(first, LaneKind.SEND, 0)
    ring.add_lane(second, LaneKind.COLLECTIVE)
    assert monitor.new_memberships() == [second]
    assert monitor.new_memberships() == []


def test_a_timing_window_covers_rings_that_appear_in_it_and_ends_at_close(tmp_path):
    monitor = CallMonitor(tmp_path)
    monitor.set_device_timing(True)
    RingWriter(tmp_path, 0)
    header = np.memmap(next(tmp_path.iterdir()), "<u8")
    monitor.calls_seen()
    assert header[Word.DEVICE_TIMING] == 1
    monitor.close()
    assert header[Word.DEVICE_TIMING] == 0
    assert use_everything(monitor) == (0, 0, 0)


def test_files_that_are_not_rings_are_passed_over(tmp_path):
    assert use_everything(CallMonitor(tmp_path / "absent")) == (0, 0, 0)
    (tmp_path / "empty.ring").touch()
    (tmp_path / "short.ring").write_bytes(b"NCCLRING")
    (tmp_path / "blank.ring").write_bytes(bytes(file_bytes(4, 4)))
    (tmp_path / "folder.ring").mkdir()
    os.mkfifo(tmp_path / "pipe.ring")
    assert use_everything(CallMonitor(tmp_path)) == (0, 0, 0)


@pytest.mark.parametrize("word", [Word.MAGIC, Word.VERSION, Word.RECORD_CAPACITY])
def test_a_ring_is_read_only_once_its_header_is_right(word, tmp_path):
    push(RingWriter(tmp_path, 0))
    header, monitor = np.memmap(next(tmp_path.iterdir()), "<u8"), CallMonitor(tmp_path)
    header[word] += 1
    assert use_everything(monitor) == (0, 0, 0)
    header[word] -= 1
    assert use_everything(monitor) == (1, 0, 1)


def test_a_ring_that_is_truncated_while_mapped_does_not_crash_the_reader(tmp_path):
    push(RingWriter(tmp_path, 0))
    monitor = CallMonitor(tmp_path)
    assert monitor.calls_seen() == 1
    os.truncate(next(tmp_path.iterdir()), 0)
    assert use_everything(monitor) == (0, 0, 0)


@pytest.mark.filterwarnings("error")
def test_overwritten_rings_never_raise(tmp_path):
    rows = 0
    for seed in range(300):
        chance = random.Random(seed)
        folder = tmp_path / str(seed)
        folder.mkdir()
        ring = RingWriter(folder, 0, lanes=2, records=16)
        ring.add_lane(Membership(1, 0, 2, 0), LaneKind.COLLECTIVE)
        for number in range(16):
            push(ring, number * 10**9)
        monitor = CallMonitor(folder)
        words = np.memmap(next(folder.iterdir()), "<u8")
        for _ in range(10):
            words[chance.randrange(len(words))] = chance.choice([2**64 - 1, chance.getrandbits(64)])
        rows += len(monitor.inferred_steps()) if seed % 2 else use_everything(monitor)[2]
    assert rows
