"""Run a script on Megatron with no supervisor and no hooks: `python alone.py SCRIPT ARGS`.

It gets only the stand-ins for a GPU, and for the fused Adam that a GPU's Megatron would have.
"""

import functools
import inspect
import runpy
import sys

from megatron_patches.emulation import cpu


def wrap(owner, name, hook):
    from megatron_patches.adapters.megatron_lm.release import Call

    original = getattr(owner, name)
    signature = inspect.signature(original)
    setattr(owner, name, lambda *a, **k: hook(Call(original, signature, a, k)))


if __name__ == "__main__":
    cpu.redirect_cuda()
    from megatron.training import training

    from megatron_patches.adapters.megatron_lm import repairs

    cpu.prepare_megatron_lm()
    repairs.use_installed_helpers()
    repairs.mend_distributed_optimizer(wrap)
    initialize = training.initialize_megatron
    training.initialize_megatron = functools.partial(initialize, allow_no_cuda=True)

    def keep_outputs(call):
        """Unlike NCCL, Gloo would go on sending from the freed memory."""
        call.arguments["config"].deallocate_pipeline_outputs = False
        return call.proceed()

    wrap(training, "train", keep_outputs)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
