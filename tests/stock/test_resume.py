"""Choosing a checkpoint in a folder that Megatron has also written to."""

from types import SimpleNamespace

import pytest

from failslow.control.recovery.resume import NothingToResume, choose_checkpoint
from failslow.protocol.capabilities import Capabilities
from failslow.protocol.orders import Resume
from failslow.storage.checkpoints import MANIFEST, TRACKER, CheckpointStore, Manifest, checksum
from failslow.topology.layout import Topology
from failslow.topology.split import Plan


def fill(store, step, kind):
    path = store.path(step)
    path.mkdir()
    (path / ("mp_rank_00" if kind == "legacy" else "__0_0.distcp")).write_text("weights")
    if kind in ("theirs", "ours", "damaged"):
        (path / ".metadata").write_text("index")
    if kind in ("ours", "damaged"):
        files = {file.name: checksum(file) for file in path.iterdir()}
        manifest = Manifest(step=step, model={}, layout=Topology(), plan=Plan(), files=files)
        (path / MANIFEST).write_text(manifest.model_dump_json())
    if kind == "damaged":
        (path / "__0_0.distcp").write_text("")


def chosen(folder, checkpoints, tracker):
    store = CheckpointStore(folder)
    for step, kind in checkpoints.items():
        fill(store, step, kind)
    if tracker is not None:
        (folder / TRACKER).write_text(tracker)
    event_log = SimpleNamespace(write=lambda event: None)
    return choose_checkpoint(Capabilities(checkpoints="megatron"), store, event_log)


@pytest.mark.parametrize(
    ("checkpoints", "tracker", "step"),
    [
        ({1: "theirs", 2: "ours"}, "2", 2),
        ({1: "theirs", 2: "unfinished"}, "1", 1),
        ({1: "theirs", 2: "theirs"}, "", 2),
        ({1: "theirs", 2: "unfinished"}, None, 1),
        ({1: "theirs", 2: "damaged"}, "2", 1),
        ({1: "legacy", 2: "legacy"}, "1\n", 1),
        ({1: "legacy", 2: "legacy"}, "\0", 2),
        ({1: "ours", 2: "ours"}, "1", 1),
        ({1: "ours"}, "7", 1),
    ],
)
def test_the_newest_complete_one_is_tracked_and_only_ours_move(
    tmp_path, checkpoints, tracker, step
):
    assert chosen(tmp_path, checkpoints, tracker) == Resume(source="disk", step=step)
    assert (tmp_path / TRACKER).read_text() == str(step)
    left = {each for each, kind in checkpoints.items() if kind != "damaged"}
    assert set(CheckpointStore(tmp_path).steps()) == left


@pytest.mark.parametrize(
    ("checkpoints", "tracker"),
    [({}, ""), ({}, "5"), ({1: "unfinished"}, None), ({1: "legacy"}, None), ({1: "damaged"}, "1")],
)
def test_a_run_never_starts_over_unasked(tmp_path, checkpoints, tracker):
    with pytest.raises(NothingToResume, match="--save"):
        chosen(tmp_path, checkpoints, tracker)


@pytest.mark.parametrize("tracker", [None, "release"])
def test_a_new_run_follows_the_scripts_own_flags(tmp_path, tracker):
    assert chosen(tmp_path, {}, tracker) == Resume()


@pytest.mark.parametrize("lowered", [TRACKER, "latest_train_state.pt"])
def test_either_of_megatrons_two_trackers_rolls_a_run_back_and_the_other_follows(tmp_path, lowered):
    store = CheckpointStore(tmp_path)
    for step in (1, 2):
        fill(store, step, "ours")
        (store.path(step) / "train_state.pt").write_text(str(step))
    store.track(2)
    (tmp_path / lowered).write_text("1")
    assert chosen(tmp_path, {}, None) == Resume(source="disk", step=1)
    assert [path.read_text() for path in tmp_path.glob("latest_*")] == ["1", "1"]
