"""Have a Gloo group run its collectives one at a time, as an NCCL group does.

PyTorch gives a group two threads, and each stores the name of the work that it has just done in
one string of the group's, with no lock (`ProcessGroupGloo::runLoop`, as of 2.13). The name of a
coalesced gather is long enough to be on the heap, so two that end together free it twice, and glibc
aborts some time later. Megatron's --overlap-param-gather has several such gathers under way.
"""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def use_one_thread_per_group() -> None:
    gloo = dist.ProcessGroupGloo
    build = gloo.__init__

    def build_with_one_thread(self: Any, *args: Any, **kwargs: Any) -> None:
        # This is how torch.distributed calls it. A caller with options of its own keeps them.
        if len(args) == 3 and set(kwargs) == {"timeout"}:
            build(self, *args, _options(kwargs["timeout"]))
        else:
            build(self, *args, **kwargs)

    gloo.__init__ = build_with_one_thread


def _options(timeout: timedelta) -> Any:
    """Python cannot ask for the default options, so this picks the devices as PyTorch does."""
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "")
    names = filter(None, interfaces.split(",")) if len(interfaces) > 1 else ()
    devices = [gloo.create_device(interface=name) for name in names]
    options._devices = devices or [gloo.create_default_device()]
    options._timeout = timeout
    options._threads = 1
    return options
