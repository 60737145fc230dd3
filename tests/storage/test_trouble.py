"""Errors in reading, deleted folders and slow deletions, with no job around them."""

import errno
import shutil
import threading

import pytest

from failslow.control.recovery.resume import choose_checkpoint
from failslow.protocol.capabilities import Capabilities
from failslow.protocol.orders import Resume
from failslow.storage.checkpoints import MANIFEST, CheckpointStore, Manifest
from failslow.storage.lease import Lease
from failslow.topology.layout import Topology
from failslow.topology.split import Plan
from tests.harness import wait_until


def publish(store, generation, step):
    staged = store.staging(generation) / store.path(step).name
    staged.mkdir(parents=True)
    manifest = Manifest(step=step, model={}, layout=Topology(), plan=Plan(), files={})
    (staged / MANIFEST).write_text(manifest.model_dump_json())
    store.publish(generation, step)


def test_a_manifest_that_cannot_be_read_is_not_damaged(disk):
    store = CheckpointStore(disk.path)
    store.hand_fence_to(1)
    publish(store, 1, 5)
    arguments = (Capabilities(checkpoints="failslow"), store, None)
    with disk.being("unreadable failslow.json"), pytest.raises(OSError) as raised:
        choose_checkpoint(*arguments)
    assert raised.value.errno == errno.EIO
    assert choose_checkpoint(*arguments) == Resume(source="disk", step=5)


def test_a_start_waits_out_errors_in_reading(disk):
    store = CheckpointStore(disk.path)
    store.hand_fence_to(1)
    publish(store, 1, 5)
    disk.set("unreadable")
    threading.Timer(0.3, disk.set, [""]).start()
    store.check_model({})
    assert store.steps() == [5]


def test_a_deleted_fence_is_not_taken_for_a_newer_generations(tmp_path):
    store = CheckpointStore(tmp_path / "saved")
    store.hand_fence_to(3)
    shutil.rmtree(store.folder)
    with pytest.raises(FileNotFoundError):
        publish(store, 3, 5)


def test_a_lease_outlives_its_folder_but_not_another_jobs_arrival(tmp_path):
    lease = Lease(tmp_path / "private", patience=1)
    (tmp_path / "private").rename(tmp_path / "deleted")
    wait_until((tmp_path / "private" / "lease.1").exists, "the lease to be taken again", 20)
    assert not lease.lost
    (tmp_path / "private" / "lease.1").write_text('{"pid": 1}')
    assert wait_until(lambda: lease.lost)
