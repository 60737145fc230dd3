"""Summing a rank's records into one row per communicator, peer and clock."""

import numpy as np

from failslow.measure.step import TRAFFIC_ROW


def summarise(rank: int, records: np.ndarray) -> np.ndarray:
    if not len(records):
        return np.zeros(0, TRAFFIC_ROW)
    route = records["peer"].astype(np.int64) << 8 | records["clock"]
    order = np.lexsort((route, records["communicator"]))
    route, communicator = route[order], records["communicator"][order]
    nbytes, milliseconds = records["bytes"][order], records["duration_ns"][order] * 1e-6
    begins = np.empty(len(order), bool)
    begins[0] = True
    begins[1:] = (route[1:] != route[:-1]) | (communicator[1:] != communicator[:-1])
    starts = begins.nonzero()[0]
    row_of = begins.cumsum() - 1
    is_largest = nbytes == np.maximum.reduceat(nbytes, starts)[row_of]

    rows = np.empty(len(starts), TRAFFIC_ROW)
    rows["rank"] = rank
    rows["communicator"] = communicator[starts]
    rows["peer"] = route[starts] >> 8
    rows["clock"] = route[starts] & 0xFF
    rows["calls"] = np.bincount(row_of)
    rows["bytes"] = np.add.reduceat(nbytes, starts)
    rows["total_ms"] = np.add.reduceat(milliseconds, starts)
    rows["quickest_ms"] = np.minimum.reduceat(np.where(is_largest, milliseconds, np.inf), starts)
    return rows
