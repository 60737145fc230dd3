"""Load an adapter only when it is wanted, as each of them imports PyTorch."""

import sys
from collections.abc import Callable

from megatron_patches.adapters import megatron_lm


def preload_bundled(device: str) -> Callable[[], object]:
    """Returns what runs a worker."""
    _emulate_cuda(device)
    # megatron-core spends a second on importing it, where it is installed. Our ranks never use it.
    sys.modules["wandb"] = None  # type: ignore[assignment]
    from megatron_patches.adapters.bundled.run import train

    del sys.modules["wandb"]
    return train


def preload_megatron_lm(device: str) -> None:
    _emulate_cuda(device)
    megatron_lm.preload()


def install_pytorch() -> None:
    from megatron_patches.adapters import pytorch

    pytorch.install()


def _emulate_cuda(device: str) -> None:
    if device == "cpu":
        from megatron_patches.emulation.cpu import redirect_cuda

        redirect_cuda()
