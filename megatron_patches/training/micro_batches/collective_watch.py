"""Find out whether ranks that a shift would give unequal counts communicate in each micro-batch.

With uneven shares, one of them would wait in such a call for ever.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch.distributed as dist

from megatron_patches.patching.functions import as_method


class CollectiveWatch:
    """Reads the backends' own counts, which also hold calls from C++ and under any other name."""

    def __init__(self, is_partner: Callable[[int], bool]) -> None:
        """A partner is a rank that always runs as many micro-batches as this one."""
        self._is_partner = is_partner
        self._crossing: dict[Any, bool] = {}
        self._sends = 0
        self._passes_with_calls = collections.Counter[str]()
        self.blind = False
        """A backend keeps no count."""

    @contextlib.contextmanager
    def watching(self, kind: str) -> Iterator[None]:
        """One pass of a model chunk over a micro-batch."""
        plain_send = dist.ProcessGroup.send

        # NCCL's count leaves out sends.
        def send(group: Any, tensors: Any, peer: int, *more: Any) -> Any:
            self._sends += not self._is_partner(dist.get_global_rank(group, peer))
            return plain_send(group, tensors, peer, *more)

        before = self._calls()
        with mock.patch.object(dist.ProcessGroup, "send", as_method(send, "send")):
            yield
        self._passes_with_calls[kind] += self._calls() != before

    def met_repeatedly(self, micro_batches: int, chunks: int) -> bool:
        """Once a step, each chunk may gather its weights and reduce its gradients."""
        most = max(self._passes_with_calls.values(), default=0)
        return most > chunks or most >= micro_batches > 1

    def _calls(self) -> int:
        calls = self._sends
        # A pass may make a group of its own.
        for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items():
            if group not in self._crossing:
                is_member = isinstance(group, dist.ProcessGroup)
                self._crossing[group] = is_member and not all(map(self._is_partner, ranks))
            if self._crossing[group]:
                try:
                    calls += count_collectives(group)
                except (AttributeError, RuntimeError):
                    self.blind = True
        return calls


def count_collectives(group: Any) -> int:
    backends = (group._get_backend(device) for device in group._device_types)
    return sum(backend._get_sequence_number_for_group() for backend in backends)
