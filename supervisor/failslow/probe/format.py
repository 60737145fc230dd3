"""The layout of a ring file: a header, a table of lanes, then the records.

ncclprobe/src/format.h describes the same bytes for the C++ writer.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

SUFFIX = ".ring"
MAGIC = int.from_bytes(b"NCCLRING", "little")
VERSION = 1
HEADER_BYTES = 256


class Word:
    """The header's 64-bit words. Writers and the reader change different cache lines."""

    MAGIC = 0  # Stored last, so that a half-made file is not yet a ring.
    VERSION = 1
    RANK = 2
    LANE_CAPACITY = 3
    RECORD_CAPACITY = 4
    HEAD = 8
    DROPPED = 9
    LANES_USED = 10
    TAIL = 16
    DEVICE_TIMING = 17


class Op(IntEnum):
    ALL_REDUCE = 1
    REDUCE_SCATTER = 2
    ALL_GATHER = 3
    BROADCAST = 4
    REDUCE = 5
    ALL_TO_ALL = 6
    GATHER = 7
    SCATTER = 8
    BARRIER = 9
    SEND = 10
    RECV = 11
    OTHER = 12
    # From here on nothing is transferred.
    GROUP = 32
    CREATE = 33
    FINALIZE = 34
    DESTROY = 35
    ABORT = 36
    REVOKE = 37
    SUSPEND = 38
    RESUME = 39


class LaneKind(IntEnum):
    COLLECTIVE = 0
    SEND = 1
    RECV = 2
    MEMBER = 3
    """Counts nothing, and only names another member of the communicator."""


# A lane counts the calls of one kind on one communicator. Unlike records, counts are never dropped.
LANE = np.dtype(
    [
        ("ready", "<u8"),
        ("communicator", "<u8"),
        ("rank", "<i4"),
        ("group_rank", "<i4"),
        # Zero where the communicator has no id that its other members share.
        ("size", "<i4"),
        ("peer", "<i4"),
        ("kind", "<u4"),
        ("clock", "<u4"),
        ("issued", "<u8"),
        ("entered", "<u8"),
        ("finished", "<u8"),
    ]
)

RECORD = np.dtype(
    [
        # The record's number in the ring, from 1. Stored last.
        ("commit", "<u8"),
        ("communicator", "<u8"),
        ("sequence", "<u8"),
        ("bytes", "<u8"),
        # CLOCK_MONOTONIC on the host, whatever the record's clock.
        ("start_ns", "<i8"),
        ("end_ns", "<i8"),
        ("duration_ns", "<i8"),
        ("peer", "<i4"),
        ("op", "u1"),
        ("clock", "u1"),
        # NCCL's error code, or 0.
        ("error", "<u2"),
    ]
)


def file_bytes(lanes: int, records: int) -> int:
    return HEADER_BYTES + lanes * LANE.itemsize + records * RECORD.itemsize


class Membership(NamedTuple):
    """Global rank `rank` is number `group_rank` of the `size` members of a communicator."""

    communicator: int
    group_rank: int
    size: int
    rank: int


class Position(NamedTuple):
    """How far a rank has come in a communicator's collectives, or in its transfers with a peer."""

    rank: int
    communicator: int
    peer: int
    """The peer's rank within the communicator; -1 for collectives."""
    kind: int
    """A LaneKind."""
    clock: int
    """A measure.Clock."""
    issued: int
    """Calls that the host has made."""
    entered: int
    """Calls that it has begun to wait in (Gloo), or whose kernel has started (device)."""
    finished: int
