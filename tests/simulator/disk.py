"""A checkpoint folder in memory, which can fail, and the controller's way to reach it."""

import errno
from concurrent.futures import Future
from pathlib import Path

from failslow.storage.checkpoints import Manifest


class Disk:
    """Stands in for CheckpointStore. `trouble` is "", "read-only", "unreadable" or "blocked"."""

    folder = Path("checkpoints")

    def __init__(self):
        self.trouble = ""
        self.manifests, self.rotten = {}, set()
        self.fence, self.names = 0, set()
        self.aside, self.tracked, self.run = False, None, None

    def _read(self):
        if self.trouble == "unreadable":
            raise OSError(errno.EIO, "Input/output error")

    def _write(self):
        if self.trouble:
            raise OSError(errno.EROFS, "Read-only file system")

    def newest_good(self):
        return max(self.manifests.keys() - self.rotten, default=0)

    def delete(self):
        self.manifests, self.rotten, self.fence, self.names = {}, set(), 0, set()
        self.aside, self.tracked, self.run = False, None, None

    def publish(self, generation, step, launch, any_split):
        """As the workers do. Returns why it failed."""
        if self.trouble or self.fence != generation:
            return self.trouble or "no fence"
        self.manifests[step] = Manifest(
            step=step,
            model={},
            layout=launch.topology,
            plan=launch.plan,
            files={},
            any_split=any_split,
        )
        self.rotten.discard(step)
        self.tracked = step
        return None

    def steps(self):
        self._read()
        return sorted(self.manifests, reverse=True)

    def read_manifest(self, step):
        self._read()
        return self.manifests.get(step)

    def has_manifest(self, step):
        return bool(self.read_manifest(step))

    def damage(self, step):
        self._read()

    def set_aside(self, step):
        self._write()
        assert step in self.rotten, f"the good checkpoint of step {step} was set aside"
        del self.manifests[step]
        self.aside = True

    def remove_snapshots(self, through_step):
        self._write()

    def has_set_aside(self):
        return self.aside

    def tracker(self):
        return None if self.tracked_step() is None else str(self.tracked)

    def tracked_step(self):
        self._read()
        return self.tracked

    def track(self, step):
        self._write()
        self.tracked = step

    def run_id(self):
        self._read()
        return self.run

    def write_run_id(self, run):
        self._write()
        self.run = run

    def snapshot_steps(self):
        return []

    def steps_in_parts(self):
        return []

    def fenced_generation(self):
        self._read()
        return self.fence

    def hand_fence_to(self, generation):
        self._write()
        self.fence = generation

    def private_names(self):
        self._read()
        return self.names

    def write_token(self, token):
        self.write_private(f"token-{token}", "")

    def write_private(self, name, text):
        self._write()
        self.names.add(name)


class DiskThread:
    """Stands in for Background: a job runs at once, unless the disk blocks."""

    def __init__(self, disk):
        self._disk, self._jobs = disk, []

    def submit(self, job, patience=0):
        self._jobs.append((job, future := Future()))
        self.run()
        return future

    def run(self):
        while self._jobs and self._disk.trouble != "blocked":
            job, future = self._jobs.pop(0)
            try:
                future.set_result(job())
            except AssertionError:
                raise
            except Exception as error:
                future.set_exception(error)
