"""The probe in several processes, over the asynchronous double."""

import contextlib
import json
import subprocess
import time

import numpy as np
import pytest

from failslow.measure.step import Clock
from failslow.probe.format import LaneKind, Op
from failslow.probe.monitor import CallMonitor
from failslow.probe.stall import late_ranks
from failslow.topology.layout import Topology
from tests.probe import native
from tests.probe.double_job import ACTIVATIONS, GRADIENTS
from tests.probe.rings import communicators, records, wait_until

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
# The double's times for a healthy transfer.
ACTIVATIONS_MS, GRADIENTS_MS = 0.02 + ACTIVATIONS * 2e-7, 0.02 + GRADIENTS * 4e-7


def env(folder, **more):
    return native.probe_env(folder, device_timing=True) | native.double_env(folder) | more


class Job:
    """Four ranks that take a step when told to."""

    def __init__(self, processes, folder):
        self.processes, self.monitor = processes, CallMonitor(folder)
        self.wait()

    def wait(self):
        assert all(process.stdout.readline() for process in self.processes)

    def start_step(self, timed):
        self.monitor.set_device_timing(timed)
        for process in self.processes:
            process.stdin.write(b"\n")

    def step(self, timed):
        self.start_step(timed)
        self.wait()
        return np.concatenate([self.monitor.take(rank, time.monotonic_ns()) for rank in range(4)])


@contextlib.contextmanager
def job(folder, options, **more):
    command = [native.DOUBLE_JOB, "--lockstep", *options.split()]
    with native.ranks(command, 4, env(folder, **more), **PIPES) as processes:
        yield Job(processes, folder)


def device_times(traffic, known, kind):
    rows = [row for row in traffic if row["clock"] == Clock.DEVICE]
    rows = [row for row in rows if known[row["communicator"]].kind == kind]
    return [float(row["quickest_ms"]) for row in rows]


def scenario(name, world_size, folder, **more):
    native.run_ranks(["-m", "tests.probe.scenarios", name], world_size, env(folder, **more))


def members(known):
    return sorted((each.kind, each.ranks) for each in known.values())


@pytest.mark.parametrize(
    ("topology", "expected"),
    [
        (Topology(tp=2, dp=2), [("dp", (0, 2)), ("dp", (1, 3)), ("tp", (0, 1)), ("tp", (2, 3))]),
        (Topology(pp=2, dp=2), [("dp", (0, 1)), ("dp", (2, 3)), ("pp", (0, 2)), ("pp", (1, 3))]),
    ],
)
def test_topology(topology, expected, tmp_path):
    command = [native.DOUBLE_JOB, "--tp", topology.tp, "--pp", topology.pp, "--steps", 1]
    native.run_ranks(command, 4, native.probe_env(tmp_path) | native.double_env(tmp_path))
    assert members(communicators(tmp_path, topology)) == sorted(
        [*expected, ("other", (0, 1, 2, 3))]
    )


@pytest.mark.parametrize("version", ["4", "5"])
def test_a_late_rank_has_the_shortest_kernel_and_only_windows_are_timed(version, tmp_path):
    with job(tmp_path, "--tp 2 --late 1 3", NCCL_DOUBLE_PROFILER=version) as running:
        before, inside, after = (running.step(timed) for timed in (False, True, False))
    assert set(before["clock"]) == set(after["clock"]) == {Clock.ENQUEUE}
    host, device = (inside[inside["clock"] == clock] for clock in (Clock.ENQUEUE, Clock.DEVICE))
    fields = ["rank", "peer", "calls", "bytes"]
    assert sorted(host[fields].tolist()) == sorted(device[fields].tolist())
    known = communicators(tmp_path, Topology(tp=2, dp=2))
    expected = [10 + ACTIVATIONS_MS, ACTIVATIONS_MS, ACTIVATIONS_MS, ACTIVATIONS_MS]
    assert device_times(inside, known, "tp") == pytest.approx(expected, rel=1e-3)


def test_a_slow_link_lengthens_even_the_shortest_kernel(tmp_path):
    with job(tmp_path, "--tp 2 --slow-link 1 3 10") as running:
        traffic = running.step(timed=True)
    times = device_times(traffic, communicators(tmp_path, Topology(tp=2, dp=2)), "dp")
    assert times == pytest.approx([GRADIENTS_MS, 10 * GRADIENTS_MS] * 2, rel=0.02)


def test_a_slow_link_between_stages_shows_in_sends_and_receives(tmp_path):
    with job(tmp_path, "--pp 2 --slow-link 0 2 10") as running:
        traffic = running.step(timed=True)
    times = device_times(traffic, communicators(tmp_path, Topology(pp=2, dp=2)), "pp")
    assert times == pytest.approx([10 * ACTIVATIONS_MS, ACTIVATIONS_MS] * 2, rel=0.1)


@pytest.mark.parametrize("culprit", [0, 3])
def test_a_stuck_gpu_is_named_though_its_host_made_every_call(culprit, tmp_path):
    with job(tmp_path, f"--tp 2 --pp 2 --stuck {culprit} --from-step 2") as running:
        running.step(timed=False)
        running.start_step(timed=True)
        known = communicators(tmp_path, Topology(tp=2, pp=2))

        def settled():
            lanes = running.monitor.positions()
            on_world = [p for p in lanes if len(known[p.communicator].ranks) == 4]
            enqueued = [p for p in on_world if p.clock == Clock.ENQUEUE and p.finished == 4]
            return len(enqueued) == 4 and late_ranks(lanes, known) == (culprit,)

        wait_until(settled)
        on_host = [p for p in running.monitor.positions() if p.clock == Clock.ENQUEUE]
    assert late_ranks(on_host, known) == ()


def test_a_host_that_stops_is_named_without_device_timing(tmp_path):
    with job(tmp_path, "--pp 2 --hang 2") as running:
        running.start_step(timed=False)
        wait_until(lambda: sum(p.finished == 3 for p in running.monitor.positions()) == 3)
        positions = json.loads(json.dumps(running.monitor.positions()))
    assert late_ranks(positions, communicators(tmp_path, Topology(pp=2, dp=2))) == (2,)


def test_lost_reports_cost_only_their_own_record(tmp_path):
    command = ["-m", "tests.probe.scenarios", "lost_reports"]
    with native.ranks(command, 2, env(tmp_path), **PIPES) as processes:
        running = Job(processes, tmp_path)
        running.start_step(timed=True)
        running.wait()
    seen = records(tmp_path, 0)
    assert seen[seen["clock"] == Clock.DEVICE]["sequence"].tolist() == [1, 3]
    assert {position[-3:] for position in running.monitor.positions()} == {(3, 3, 3)}


def host_communicators(folder):
    on_host = {p.communicator for p in CallMonitor(folder).positions() if p.clock == Clock.ENQUEUE}
    known = communicators(folder, Topology(dp=4))
    return {identity: known[identity].ranks for identity in on_host}


def test_every_way_of_making_a_communicator_gives_its_members_one_id(tmp_path):
    scenario("lifetimes", 4, tmp_path)
    known = host_communicators(tmp_path)
    expected = [(0, 1), (0, 1, 2, 3), (0, 2), (0, 3), (1, 2, 3), (1, 3), (3, 2, 1, 0)]
    assert sorted(known.values()) == expected
    (call,) = [record for record in records(tmp_path, 0) if record["op"] == Op.ALL_REDUCE]
    assert known[call["communicator"]] == (0, 2)  # On the handle of one that was aborted.


def test_children_of_a_non_blocking_communicator_are_told_apart(tmp_path):
    scenario("non_blocking", 4, tmp_path)
    known = host_communicators(tmp_path)
    rows = CallMonitor(tmp_path).take(0, time.monotonic_ns())
    assert {known[row["communicator"]]: row["bytes"] for row in rows} == {(0, 1): 4, (0, 2): 8}


def test_a_forked_worker_records_and_its_own_children_do_not(tmp_path):
    scenario("forks", 1, tmp_path)
    assert len(list(tmp_path.glob("*.ring"))) == 1
    assert records(tmp_path, 5)["op"].tolist() == [Op.CREATE, Op.ALL_REDUCE]


def test_a_full_ring_drops_records_but_keeps_its_counts(tmp_path):
    scenario("flood", 1, tmp_path)
    monitor = CallMonitor(tmp_path)
    (position,) = [p for p in monitor.positions() if p.clock == Clock.ENQUEUE]
    assert (position.kind, position.entered, position.finished) == (LaneKind.COLLECTIVE, 4e4, 4e4)
    assert monitor.calls_seen() == 40001
    assert monitor.dropped() == 40000 - monitor.take(0, time.monotonic_ns())["calls"].sum() > 0


@pytest.mark.parametrize(("directory", "notices"), [("", 0), ("/dev/null/rings", 1)])
def test_without_a_usable_directory_calls_are_only_forwarded(directory, notices, tmp_path, capfd):
    (tmp_path / "ncclprobe.log").touch()
    scenario("flood", 1, tmp_path, NCCLPROBE_RING_DIR=directory)
    assert capfd.readouterr().out == "[0]\n"
    assert len((tmp_path / "ncclprobe.log").read_text().splitlines()) == notices


def test_steps_are_inferred_from_a_running_job(tmp_path):
    command = [native.DOUBLE_JOB, "--tp", 2, "--pp", 2, "--steps", 10**6]
    monitor, steps = CallMonitor(tmp_path), []
    with native.ranks(command, 4, env(tmp_path)):

        def enough():
            steps.extend(monitor.inferred_steps())
            return sum(step.index == 20 for step in steps) == 4

        wait_until(enough)
    # Each host waits for its GPU after a step, so all enqueue the next at about the same time.
    spreads_ms = [
        np.ptp([step.end_ns for step in steps if step.index == index]) / 1e6
        for index in range(1, 21)
    ]
    assert min(spreads_ms) < np.median([step.time_ms for step in steps]) / 2
    assert {(step.rank, step.index) for step in steps if step.index <= 20} == {
        (rank, index) for rank in range(4) for index in range(1, 21)
    }
