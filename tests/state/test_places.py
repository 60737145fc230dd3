"""Which snapshots a rank's places hold while copies are slow, with no processes."""

import random

import pytest

from failslow.protocol.snapshots import Part, SnapshotId
from failslow.storage import snapshots as files
from failslow.storage.budget import FULL, LOCAL, ONE_COPY, QUICK_COPIES
from megatron_patches.state.copy_schedule import CopySchedule
from megatron_patches.state.places import Places

SIZE = 4096


@pytest.mark.parametrize("allotment", [FULL, ONE_COPY, QUICK_COPIES, LOCAL])
@pytest.mark.parametrize("seed", range(3))
def test_the_last_snapshot_stays_and_so_does_all_that_a_copy_needs(tmp_path, allotment, seed):
    chance, places, copies = random.Random(seed), Places(tmp_path, 0, None), CopySchedule(None)
    copies.allotment, kept, arrives, copied = allotment, None, 0, set()
    places.arrange(SIZE, allotment, [None])
    for step in range(1, 150):
        unsent = bool(copies.sending) and step < arrives
        copies.note(step, unsent and bool(places.holder(copies.sending)), not unsent)
        copied.add(copies.copied)
        if copies.wants(snapshot := SnapshotId(1, step)):
            arrives = step + chance.choice([1, 1, 3, 9])
        protected = (kept, *copies.protected)
        files.withdraw(path := places.spare(protected).path)
        needed = protected if allotment.own > 2 else [kept]
        assert all(places.holder(each) for each in needed if each not in (None, snapshot))
        files.describe(path, Part(snapshot=snapshot, rank=0, world_size=1, size=SIZE))
        kept = snapshot
    assert places.bytes_held() == allotment.own * SIZE
    assert (len(copied) > 4) == bool(allotment.copies)


def test_a_place_shrinks_only_once_its_snapshot_is_outdated(tmp_path):
    places, old, new = Places(tmp_path, 0, None), SnapshotId(1, 1), SnapshotId(1, 2)
    places.arrange(8 * SIZE, FULL, [None])
    files.describe(places.paths[2], Part(snapshot=old, rank=0, world_size=1, size=8 * SIZE))
    places.arrange(SIZE, LOCAL, [old])
    assert places.holder(old) and places.bytes_held() == 9 * SIZE and not places.all_fit(SIZE)
    files.describe(places.spare([old]).path, Part(snapshot=new, rank=0, world_size=1, size=SIZE))
    assert not places.are_ready(SIZE, LOCAL, [new])
    places.arrange(SIZE, LOCAL, [new])
    assert places.holder(new) and places.bytes_held() == 2 * SIZE and places.all_fit(SIZE)
