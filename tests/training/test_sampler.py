"""The feed gives every step the same micro-batches, however they are shared out."""

import pytest
from torch.utils.data import DataLoader

from megatron_patches.training.micro_batches.sampler import ShareLoader

SIZE, REPLICAS, BATCH = 2, 2, 12


class Sequential:
    """Megatron's sampler is in a checkout only. It deals micro-batches to the replicas in turn."""

    total_samples, micro_batch_size = 6 * BATCH, SIZE

    def __init__(self, consumed, replica):
        self.consumed_samples, self.data_parallel_rank = consumed, replica

    def __iter__(self):
        first = self.consumed_samples + SIZE * self.data_parallel_rank
        for start in range(first, self.total_samples, SIZE * REPLICAS):
            yield list(range(start, start + SIZE))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("earlier_phases", [0, 100])
def test_what_was_read_ahead_is_neither_repeated_nor_lost(workers, earlier_phases):
    def feed(replica):
        loader = DataLoader(
            range(Sequential.total_samples),
            batch_sampler=Sequential(BATCH, replica),
            num_workers=workers,
            persistent_workers=bool(workers),
        )
        return iter(ShareLoader(loader, earlier_phases + BATCH))

    feeds, current = [feed(replica) for replica in range(REPLICAS)], (3, 3)
    for step, shares in enumerate([(3, 3), (5, 1), (5, 1), (3, 3), (2, 4)], start=1):
        if shares != current:
            for each in feeds:
                each.reshare(shares, earlier_phases + step * BATCH)
        current = shares
        seen = [next(f).tolist() for f, own in zip(feeds, shares, strict=True) for _ in range(own)]
        assert sorted(seen) == [[n, n + 1] for n in range(step * BATCH, (step + 1) * BATCH, SIZE)]
