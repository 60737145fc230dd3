"""Leave out of a worker's state what DROP names, to show that the tests would notice."""

import os
import sys


def arm():
    if not (module := sys.modules.get("megatron_patches.state.training_state")):
        return
    if os.environ["DROP"] == "moments":
        # Zeros train on, and differ. What unset memory holds could also be a NaN.
        module.TrainingState.leave_moments_unset = lambda _: None
        shards = module.TrainingState.shards
        module.TrainingState.shards = lambda state: [
            shard for shard in shards(state) if "/exp_avg" not in shard.name
        ]
    else:
        names = sys.modules["megatron_patches.state.names"]
        names._expert_part = names._dense_part


os.register_at_fork(after_in_child=arm)
