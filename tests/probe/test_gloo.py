import json
import subprocess
import sys
import time

import pytest

from failslow.measure.step import Clock, Communicator
from failslow.probe.format import Op
from failslow.probe.monitor import CallMonitor
from failslow.probe.stall import late_ranks
from failslow.topology.layout import Topology
from tests.probe.native import ROOT
from tests.probe.rings import communicators, records


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    subprocess.run([sys.executable, "-m", "tests.probe.gloo_worker", folder], check=True, cwd=ROOT)
    return folder


def result(folder, rank):
    return json.loads((folder / f"result{rank}.json").read_text())


def test_every_operation_is_recorded_once_with_its_size(runs):
    folder = runs / "every_operation"
    collectives = [
        (Op.ALL_REDUCE, 16), (Op.BROADCAST, 20), (Op.ALL_GATHER, 24), (Op.ALL_GATHER, 28),
        (Op.REDUCE_SCATTER, 32), (Op.ALL_TO_ALL, 40), (Op.REDUCE, 44), (Op.GATHER, 48),
        (Op.SCATTER, 52), (Op.BARRIER, 0), (Op.ALL_REDUCE, 12),
    ]  # fmt: skip
    for rank, op in enumerate((Op.SEND, Op.RECV)):
        seen = records(folder, rank)
        assert seen[["op", "bytes"]].tolist() == [*collectives, (op, 12), (op, 36)]
        assert seen["sequence"].tolist() == [*range(1, 12), 1, 2]
        assert seen["peer"].tolist() == [-1] * 11 + [1 - rank] * 2
        assert set(seen["clock"]) == {Clock.BLOCKING}
        assert result(folder, rank) == [2.0] * 4
    assert list(communicators(folder, Topology(dp=2)).values()) == [Communicator((0, 1), "dp")]


def test_waiting_for_a_late_peer_is_measured(runs):
    folder = runs / "late_peer"
    (row,) = CallMonitor(folder).take(0, time.monotonic_ns())
    assert row["calls"] == 2
    assert row["quickest_ms"] >= 300
    assert row["quickest_ms"] == pytest.approx(result(folder, 0) / 1e6)


def test_the_wire_is_beneath_the_measurement(runs):
    folder = runs / "wire"
    for rank in (0, 1):
        seen = [[[0, 1], 4], [[1, 0], 8], [[0, 1], 400]]
        assert result(folder, rank) == {"seen": seen, "hidden_ns": 0}
        transfer, added = records(folder, rank)
        assert transfer["duration_ns"] >= 50e6
        assert (added["op"], added["bytes"], added["sequence"]) == (Op.ALL_REDUCE, 400, 1)
        assert added["duration_ns"] >= 57e6


def test_a_fault_is_reported_once_and_training_goes_on(runs):
    folder = runs / "faults"
    assert result(folder, 0) == 16
    log = (folder / "ncclprobe.log").read_text()
    assert log.count("wire hook") == log.count("no longer recorded") == 2  # One for each rank.
    assert len(records(folder, 0)) == 2


def test_blocked_time_is_counted_even_if_no_ring_can_be_made(runs):
    folder = runs / "missing_folder"
    assert result(folder, 0) > 0
    assert (folder / "ncclprobe.log").read_text().count("cannot make a ring") == 2


def test_a_python_subclass_of_process_group_does_not_recurse(runs):
    assert result(runs / "subclass", 0) == "RuntimeError"  # torch's own: it has no backend.


def test_a_hang_is_traced_to_the_rank_at_the_end_of_the_chain(runs):
    folder = runs / "hang"
    assert late_ranks(result(folder, 0), communicators(folder, Topology(dp=4))) == (3,)


def test_megatron_s_traffic_topology_and_steps(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "tests.probe.megatron_worker", tmp_path], check=True, cwd=ROOT
    )
    folder, topology = tmp_path / "train", Topology(tp=2, pp=2, dp=2)
    assert not [*folder.glob("*.failed"), *folder.glob("*.log")]
    known, steps = communicators(folder, topology), CallMonitor(folder).inferred_steps()
    for rank in range(topology.world_size):
        mine = [step for step in steps if step.rank == rank]
        assert [step.index for step in mine] == list(range(1, 12))
        assert all(0 < step.wait_ms < step.time_ms for step in mine)
        calls = {known[row["communicator"]].kind: row["calls"] for row in mine[-1].traffic}
        # For each of three micro-batches, one call forward and one backward.
        assert calls == {"tp": 6, "pp": 6, "dp": 1, "other": 1}
