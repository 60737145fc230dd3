"""Move the state of real Mamba layers between two stages. The argument is a folder to work in.

Their kernels need a GPU, so `mamba_ssm` is a stub, and the gradients are made up.
"""

# ruff: noqa: E402

import sys
import types
import zlib
from dataclasses import replace
from pathlib import Path

from megatron_patches.emulation.cpu import redirect_cuda

redirect_cuda()

import torch


class RMSNorm(torch.nn.Module):
    def __init__(self, size, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(size))


for name in ("", ".ops", ".ops.triton", ".ops.triton.layernorm_gated", ".ops.triton.ssd_combined"):
    sys.modules[f"mamba_ssm{name}"] = stub = types.ModuleType(f"mamba_ssm{name}")
    vars(stub).update(RMSNorm=RMSNorm, __version__="2.2.6", __path__=[])
    stub.mamba_chunk_scan_combined = stub.mamba_split_conv1d_scan_combined = lambda: None

from hybrid_layers import STACK
from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec

from failslow.protocol.snapshots import Origin
from megatron_patches.distributed.collectives import gather
from megatron_patches.state.lineage import Lineage
from megatron_patches.state.snapshots import Snapshots
from megatron_patches.state.training_state import TrainingState
from tests.state.ranks import assignment, run_ranks

LINEARS = MambaMixerSubmodules(
    tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
)
MAMBA = ModuleSpec(
    MambaLayer, submodules=MambaLayerSubmodules(mixer=ModuleSpec(MambaMixer, submodules=LINEARS))
)


def build(pattern, seed):
    torch.manual_seed(seed)
    config = TransformerConfig(
        num_layers=5,
        hidden_size=64,
        num_attention_heads=2,
        mamba_num_groups=1,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        transformer_impl="local",
    )
    model = HybridModel(
        config,
        replace(STACK, submodules=replace(STACK.submodules, mamba_layer=MAMBA)),
        vocab_size=128,
        max_sequence_length=16,
        hybrid_layer_pattern=pattern,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )
    sharing = distributed.DistributedDataParallelConfig()
    chunks = [distributed.DistributedDataParallel(config, sharing, model)]
    settings = optimizer.OptimizerConfig(lr=0.01, clip_grad=0)
    adam = optimizer.get_megatron_optimizer(settings, chunks, use_gloo_process_groups=False)
    state = TrainingState(chunks, adam)
    assert state.unnamed() == []
    state.restore_scalars(state.scalars())
    return state, adam


def step(state, adam, number):
    for shard in state.shards():
        if hasattr(shard.tensor, "main_grad"):
            seed = torch.Generator().manual_seed(zlib.crc32(shard.name.encode()) + number)
            shard.tensor.main_grad.normal_(generator=seed)
    adam.step()
    own = {shard.name: shard.tensor.detach().numpy().tobytes() for shard in state.shards()}
    return {name: data for each in gather(own) for name, data in each.items()}


def move(rank, folder):
    parallel_state.initialize_model_parallel(1, 2, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    snapshots = Snapshots(assignment(folder, rank, 1), Lineage({}, Origin()), True)
    state, adam = build("M*M|-M", seed=1)
    step(state, adam, 1)
    snapshots.take(state, {}, 1, ()).result()
    expected = step(state, adam, 2)
    state.free()
    state, adam = build("M|*M-M", seed=2)
    snapshots.load(state, snapshots.latest)
    assert step(state, adam, 2) == expected
    for name in ("A_log", "D", "dt_bias", "norm.weight"):
        assert f"tp0of1/decoder.layers.3.mixer.{name}/exp_avg" in expected


if __name__ == "__main__":
    run_ranks(move, Path(sys.argv[1]))
