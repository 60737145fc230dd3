import os
import signal
import subprocess

from torch.utils.data import DataLoader, Dataset

from megatron_patches.training.loader_signals import shield
from tests.harness import is_alive, wait_until


class Pids(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return os.getpid()


def test_a_loader_outlives_a_schedulers_signal_and_obeys_its_rank():
    loader = DataLoader(Pids(), num_workers=1)
    shield([None, [loader]])
    batches = iter(loader)
    pid = int(next(batches))
    subprocess.run(["sh", "-c", f"kill -TERM {pid}"], check=True)
    assert [int(next(batches)) for _ in range(50)] == [pid] * 50
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: not is_alive(pid), "the loader's end")
