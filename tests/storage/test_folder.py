"""The checkpoint folder's fence and lease."""

import json
import os
import threading

import pytest

from failslow.errors import UserError
from failslow.storage.checkpoints import MANIFEST, TRACKER, CheckpointStore, Fenced
from failslow.storage.lease import Lease
from tests.harness import wait_until


@pytest.fixture
def store(tmp_path):
    store = CheckpointStore(tmp_path)
    store.hand_fence_to(1)
    return store


def stage(store, generation, step, text="weights"):
    folder = store.staging(generation) / store.path(step).name
    folder.mkdir(parents=True)
    (folder / "shard").write_text(text)


def test_a_checkpoint_shows_only_once_published(store):
    stage(store, 1, 5)
    assert store.steps() == []
    store.publish(1, 5)
    assert (store.steps(), (store.folder / TRACKER).read_text()) == ([5], "5")
    stage(store, 1, 5, "newer")
    assert (store.publish(1, 5) / "shard").read_text() == "newer"


def test_a_generation_that_was_cut_off_can_neither_publish_nor_prune(store):
    for step in (1, 2, 3):
        stage(store, 1, step)
        store.publish(1, step)
    store.hand_fence_to(2)
    stage(store, 1, 4)
    with pytest.raises(Fenced):
        store.publish(1, 4)
    with pytest.raises(Fenced):
        store.prune(1, keep=2)
    assert (store.steps(), store.fenced_generation()) == ([3, 2, 1], 2)


def test_foreign_and_newer_checkpoints_are_refused(store):
    store.path(1).mkdir()
    with pytest.raises(UserError, match="none with a readable"):
        store.check_model({})
    manifest = {"format": 2, "step": 1, "model": {}, "layout": {}, "plan": {}, "files": {}}
    (store.path(1) / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="newer failslow"):
        store.check_model({})


def test_a_lease_is_refused_while_held_and_free_once_released(tmp_path):
    lease = Lease(tmp_path, patience=30)
    with pytest.raises(UserError, match=f"process {os.getpid()}"):
        Lease(tmp_path, patience=30)
    lease.release()
    Lease(tmp_path, patience=30).release()


def test_a_holder_on_another_host_keeps_the_lease_only_while_it_renews(tmp_path):
    file = tmp_path / "lease.1"
    file.write_text(json.dumps({"host": "far", "space": "elsewhere", "pid": 1}))
    done = threading.Event()

    def renew():
        while not done.wait(0.05):
            os.utime(file)

    holder = threading.Thread(target=renew)
    holder.start()
    try:
        with pytest.raises(UserError, match="on far"):
            Lease(tmp_path, patience=30)
    finally:
        done.set()
        holder.join()
    Lease(tmp_path, patience=0.2).release()
    assert not file.exists()


def test_a_holder_notices_that_it_was_replaced(tmp_path):
    lease = Lease(tmp_path, patience=1)
    (tmp_path / "lease.2").touch()
    assert wait_until(lambda: lease.lost)
