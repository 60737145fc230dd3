"""Errors in reading, deleted folders and slow deletions, with no job around them."""

import errno
import shutil
import threading
from pathlib import Path

import pytest

from failslow.control.resume import choose
from failslow.node.files import HandoverCleaner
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
        choose(*arguments)
    assert raised.value.errno == errno.EIO
    assert choose(*arguments) == Resume(source="disk", step=5)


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


def test_a_hand_over_is_deleted_while_the_agent_goes_on(tmp_path, monkeypatch):
    may_finish, delete = threading.Event(), shutil.rmtree
    monkeypatch.setattr(shutil, "rmtree", lambda *args: may_finish.wait(60) and delete(*args))
    for generation in (1, 2):
        (tmp_path / f"state-{generation}").mkdir()
    cleaner = HandoverCleaner(tmp_path, wake=lambda: None)
    cleaner.keep_only([2])
    assert cleaner.busy and not cleaner.holds(1) and cleaner.holds(2)
    may_finish.set()
    wait_until(lambda: not cleaner.busy)
    assert [path.name for path in Path(tmp_path).iterdir()] == ["state-2"]
