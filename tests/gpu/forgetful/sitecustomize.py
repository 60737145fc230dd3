"""Make restarted workers lose Adam's moments, as a faulty hand-over would."""

import os

from megatron_patches.patching.import_hook import after_import


def install():
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    steps = []

    def forget(optimizer, *_):
        if not steps and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
            for state in optimizer.state.values():
                state["exp_avg"].zero_()
                state["exp_avg_sq"].zero_()
            print("Adam's state is dropped")
        steps.append(optimizer)

    register_optimizer_step_pre_hook(forget)


after_import("torch", install)
