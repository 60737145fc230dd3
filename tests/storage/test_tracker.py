"""Megatron's tracker in a real folder, through seeded saves, crashes and an operator's edits."""

import contextlib
import random

import pytest

from failslow.storage.checkpoints import MANIFEST, TRACKER, CheckpointStore

KEEP = 2
TYPED = ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", " {:07d} "]


class Crash(Exception):
    pass


class CrashesBeforeTracking(CheckpointStore):
    def track(self, step):
        raise Crash


def save(store, generation, step):
    """As the workers do. The manifest tells this save from any other of its step."""
    staged = store.staging(generation) / store.path(step).name
    staged.mkdir(parents=True)
    (staged / MANIFEST).write_text(f"{generation} {step}")
    store.pass_over(generation, store.tracked_step() or 0, step)
    store.publish(generation, step)
    store.prune(generation, KEEP)


@pytest.mark.parametrize("seed", range(12))
def test_the_tracker_follows_saves_and_the_operator_and_nothing_passed_over_is_lost(tmp_path, seed):
    chance, store = random.Random(seed), CheckpointStore(tmp_path)
    store.hand_fence_to(1)
    save(store, 1, step := 1)
    passed_over, lagging = set(), None
    for generation in range(2, 20):
        store.hand_fence_to(generation)
        # After a crash the tracker lags, and to type its number again cannot be seen.
        older = [each for each in store.steps() if step > each != lagging]
        if older and chance.random() < 0.3:
            step = chance.choice(older)
            left = (store.path(each) / MANIFEST for each in store.steps() if each > step)
            passed_over.update(path.read_text() for path in left)
            (tmp_path / TRACKER).write_bytes(chance.choice(TYPED).format(step).encode())
            store.prune(generation, KEEP)
        else:
            step += chance.randint(1, 3)
            saver = CrashesBeforeTracking(tmp_path) if chance.random() < 0.3 else store
            with contextlib.suppress(Crash):
                save(saver, generation, step)
            lagging = int(store.tracker())
        assert store.tracked_step() == step and step in store.steps()
        assert passed_over <= {path.read_text() for path in tmp_path.glob(f"iter_*/{MANIFEST}")}
    save(store, generation, step + 1)
    assert store.steps() == [step + 1, step]
