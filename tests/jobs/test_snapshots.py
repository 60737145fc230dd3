"""The bundled trainer goes on from snapshots, or from the next source if they are no good."""

import os
import signal

import pytest

from failslow.storage import snapshots
from tests.harness import TINY, cluster_arguments, free_port

PP2 = (*TINY, "--tp", 1, "--pp", 2)
EVERY_3 = (*PP2, "--snapshot-interval", 3, "--max-restarts", 9)
slow = pytest.mark.slow


def parts(job):
    folders = job.memory.glob("*/snapshots")
    return {path: p for folder in folders for path, p in snapshots.read_parts(folder).items()}


def last_start(job, generation):
    job.wait_running(generation=generation)
    return job.events("generation_started")[-1]


def hold(job, faults):
    """Keep the ranks in the middle of a step, so that their snapshots stay as they are."""
    faults.arm("hang", rank=0)
    job.wait_for(lambda: not faults.path.exists(), "the hang")
    job.wait_for(lambda: len(parts(job)) == 4, "whole snapshots")
    return sorted({part.snapshot.step for part in parts(job).values()})


def test_a_crash_costs_no_more_than_the_interval_and_a_step(supervisor, reference, faults):
    job = supervisor(*EVERY_3, env=faults.env)
    job.wait_running(step=8)
    faults.arm("die in a snapshot", rank=1)
    start = last_start(job, 2)
    assert start["source"] == "snapshot" and 2 <= start["lost_steps"] <= 4

    job.advance(8)
    pid, (older, newer) = job.worker_pid(1), hold(job, faults)
    path, part = next((f, p) for f, p in parts(job).items() if p.snapshot.step == newer)
    with path.open("r+b") as file:
        file.seek(part.size // 2)
        file.write(b"rotten")
    os.kill(pid, signal.SIGKILL)
    assert last_start(job, 4)["step"] == older
    (set_aside,) = job.events("snapshot_set_aside")
    assert set_aside["step"] == newer and "checksum" in set_aside["reason"]
    job.stop()
    reference.check(PP2, job.losses())


@slow
def test_a_snapshot_that_is_not_finite_gives_way_to_the_one_before(supervisor, reference, faults):
    job = supervisor(*PP2, "--snapshot-interval", 1, env=faults.env)
    job.wait_running(step=5)
    faults.arm("overflow", rank=0)
    job.wait_for_event("loss_recovered")
    (set_aside,) = job.events("snapshot_set_aside")
    assert "not finite" in set_aside["reason"]
    assert job.events("generation_started")[-1]["step"] == set_aside["step"] - 1
    job.stop()
    reference.check(PP2, job.losses())


@slow
@pytest.mark.parametrize("end", ["gives up", "is preempted"])
def test_the_same_command_goes_on_from_the_snapshot_of_a_job_that(
    supervisor, reference, faults, end
):
    command = (*PP2, "--snapshot-interval", 3, "--max-restarts", 0, "--grace", 2)
    job = supervisor(*command, env=faults.env)
    job.wait_running(step=8)
    pid, (_, newest) = job.worker_pid(1), hold(job, faults)
    os.kill(*((pid, signal.SIGKILL) if end == "gives up" else (job.process.pid, signal.SIGTERM)))
    job.finish(1 if end == "gives up" else 128 + signal.SIGTERM)
    assert f"goes on from the snapshot of step {newest}" in job.console()
    losses = job.losses()

    again = supervisor(*command)
    again.wait_running(step=newest + 5)
    again.stop()
    (start,) = again.events("generation_started")
    assert (start["source"], start["step"]) == ("snapshot", newest)
    assert not list(again.logdir.glob("checkpoints/snapshot_*"))
    reference.check(PP2, losses | again.losses())


@slow
def test_snapshots_that_do_not_fit_are_said_to_be_off(supervisor, small_disk):
    job = supervisor(*PP2, "--hsize", 256, memory=small_disk(64))
    job.wait_running(step=10)
    (off,) = job.events("snapshots_off")
    assert "node 0 needs 7" in off["message"] and "MiB are clearly free" in off["message"]
    job.must("repartition", "1,3")
    job.stop()
    assert job.events("generation_started")[-1]["source"] == "live"
    assert len(job.events("snapshots_off")) == 1


@pytest.mark.storage
def test_places_shrink_as_well_as_grow(supervisor, small_disk):
    """The memory holds two snapshots at any split, but not each rank's largest."""
    job = supervisor(*EVERY_3, "--layers", 8, "--hsize", 128, memory=small_disk(56))
    for split in ("1,7", "6,2", "1,7"):
        job.advance(8)
        job.must("repartition", split)
    step = job.advance(8)["step"]
    job.wait_for(lambda: job.status()["last_good_step"] >= step, "a snapshot")
    assert not job.events("snapshots_off")
    sizes = {
        rank: {path.stat().st_size for path in job.memory.rglob(f"own-{rank}-*.bin")}
        for rank in (0, 1)
    }
    assert max(sizes[0]) < min(sizes[1]) / 3


@pytest.mark.storage
def test_snapshots_that_no_longer_fit_are_replaced_by_a_save_and_come_back(supervisor, small_disk):
    job = supervisor(*EVERY_3, "--layers", 8, "--hsize", 128, memory=small_disk(64))
    job.advance(8)
    with (filler := job.memory / "filler").open("wb") as file:
        file.write(bytes(17 << 20))
    job.must("repartition", "3,5")
    assert job.wait_for_event("checkpoint_saved") and job.events("snapshots_off")
    filler.unlink()
    job.must("repartition", "4,4")
    step = job.advance(1)["step"]
    job.wait_for(lambda: job.status()["last_good_step"] > step, "a snapshot")


@slow
def test_the_copies_are_given_up_before_the_snapshots(supervisor, small_disk):
    port, flags = free_port(), (*EVERY_3, "--layers", 8, "--hsize", 128)
    first, _ = (
        supervisor(*flags, *cluster_arguments(2, n), name=f"node{n}", port=port, memory=memory)
        for n, memory in enumerate([None, small_disk(36)])
    )
    message = first.wait_for_event("snapshots_reduced")["message"]
    assert "not copied to other nodes" in message and "node 1 needs" in message
    status = first.advance(10)
    assert status["last_good_step"] > status["node_good_step"] == 0


@slow
def test_a_spare_needs_no_shared_folder(supervisor, reference):
    port, flags = free_port(), (*EVERY_3, "--node-timeout", 3)
    first, second, _ = (
        supervisor(*flags, *cluster_arguments(2, n), *more, name=f"node{n}", port=port)
        for n, more in enumerate([(), (), ("--spare",)])
    )
    first.wait_running(step=10)
    second.kill()
    start = last_start(first, 2)
    assert start["source"] == "snapshot" and first.events("node_replaced")
    first.advance(3)
    reference.check(PP2, first.losses())
