"""`unwatched.py DEVICE SCRIPT ARGUMENT...` runs a Megatron-LM script with no watching.

It gets only what Megatron needs to start at all: built dataset helpers, and the shims for a CPU.
"""

import functools
import runpy
import sys
from pathlib import Path

device, *sys.argv = sys.argv[1:]
sys.path[0] = str(Path(sys.argv[0]).parent)
if device == "cpu":
    from megatron_patches.emulation.cpu import prepare_megatron_lm, redirect_cuda

    redirect_cuda()

from megatron_patches.adapters.megatron_lm import repairs  # noqa: E402

repairs.use_installed_helpers()
if device == "cpu":
    prepare_megatron_lm()
    initialize = repairs.training.initialize_megatron
    repairs.training.initialize_megatron = functools.partial(initialize, allow_no_cuda=True)
runpy.run_path(sys.argv[0], run_name="__main__")
