"""In the bundled trainer's workers, take all measuring out of every other step.

Each step's CPU time on the training thread goes to the folder that STEP_COSTS names.
"""

import os
import sys
import time


def alternate():
    if "megatron_patches.adapters.bundled.trainer" not in sys.modules:
        return
    import torch.distributed as dist
    from megatron.core.pipeline_parallel import schedules

    from megatron_patches.adapters.bundled.trainer import BundledTrainer

    owners = (dist.ProcessGroup, dist.Work, schedules)
    bare = [(owner, name, value) for owner in owners for name, value in vars(owner).items()]
    train_step, patches = BundledTrainer._train_step, []

    def find_patches(trainer):
        for owner, name, value in bare:
            if callable(value) and vars(owner)[name] is not value:
                patches.append((owner, name, value, vars(owner)[name]))
        for module in trainer._model.modules():
            for name in ("_forward_hooks", "_forward_pre_hooks"):
                if hooks := getattr(module, name):
                    patches.append((module, name, type(hooks)(), hooks))
        optimizer, session = trainer._optimizer, trainer._session
        patches.append((optimizer, "step", optimizer.step.__wrapped__, optimizer.step))
        patches.append((session, "end_step", lambda *_: None, session.end_step))

    def timed_step(trainer):
        if not patches:
            find_patches(trainer)
        measured = trainer.step % 4 in (0, 3)
        for owner, name, *versions in patches:
            setattr(owner, name, versions[measured])
        began = time.thread_time()
        train_step(trainer)
        spent_ms = (time.thread_time() - began) * 1000
        with open(os.path.join(os.environ["STEP_COSTS"], os.environ["RANK"]), "a") as file:
            file.write(f"{int(measured)} {spent_ms}\n")

    BundledTrainer._train_step = timed_step


os.register_at_fork(after_in_child=alternate)
