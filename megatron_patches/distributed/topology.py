"""How megatron-core has arranged the ranks."""

import torch.distributed as dist
from megatron.core import parallel_state

from failslow.topology.layout import Topology


def megatron_topology() -> Topology:
    """Call once its process groups exist."""
    tp = parallel_state.get_tensor_model_parallel_world_size()
    pp = parallel_state.get_pipeline_model_parallel_world_size()
    cp = parallel_state.get_context_parallel_world_size()
    return Topology(
        tp=tp,
        pp=pp,
        dp=dist.get_world_size() // (tp * pp * cp),
        cp=cp,
        ep=parallel_state.get_expert_model_parallel_world_size(),
        chunks=parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1,
    )
