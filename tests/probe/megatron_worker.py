"""A tiny model through megatron-core's own pipeline schedule, TP layers and DDP, over Gloo.

Usage: megatron_worker.py FOLDER
"""

# ruff: noqa: E402
import sys
import time
from pathlib import Path

import torch

from megatron_patches.emulation.cpu import redirect_cuda
from megatron_patches.profiling import gloo_probe

redirect_cuda()

from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer import MegatronModule, TransformerConfig

from tests.probe.gloo_worker import run

STEPS, MICRO_BATCHES, SEQUENCE, HIDDEN = 12, 3, 4, 8


class JobState(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False
    pre_process = post_process = False

    def __init__(self, config):
        super().__init__(config)
        self.linear = RowParallelLinear(
            HIDDEN,
            HIDDEN,
            config=config,
            init_method=config.init_method,
            bias=False,
            input_is_parallel=False,
            skip_bias_add=True,
        )

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self):
        first = torch.ones(SEQUENCE, 1, HIDDEN, requires_grad=True)
        return self.linear(first if self.received is None else self.received)[0]


def train(rank, folder):
    parallel_state.initialize_model_parallel(2, 2)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=HIDDEN,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
    )
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), JobState(config))
    config.finalize_model_grads_func = finalize_model_grads
    for _ in range(STEPS):
        model.zero_grad_buffer()
        get_forward_backward_func()(
            forward_step_func=lambda _, stage: (stage(), lambda output: (output.sum(), {})),
            data_iterator=None,
            model=model,
            num_microbatches=MICRO_BATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=1,
        )
        torch.distributed.all_reduce(torch.ones(1))
        time.sleep(0.15)


if __name__ == "__main__":
    torch.set_num_threads(1)
    gloo_probe.install()
    run(train, 8, Path(sys.argv[1]))
