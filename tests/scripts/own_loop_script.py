"""A training loop of its own over real megatron-core, as Megatron-Bridge and ms-swift have.

The files `slow` and `hang` in its folder make rank 1 misbehave, and `finish` ends it.
"""

import argparse
import contextlib
import os
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist

from failslow import api
from megatron_patches.emulation.cpu import redirect_cuda

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    redirect_cuda()

from megatron.core import distributed, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.enums import ModelType  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

LAYER_SECONDS, SEQUENCE, MICRO_BATCHES, EVALUATION_STEP, OVERFLOW_STEP = 0.02, 8, 2, 4, 6
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shards", type=int, default=1)
parser.add_argument("--stages", type=int, default=1)
parser.add_argument("--api", action="store_true")
parser.add_argument("--torch-optimizer", action="store_true")
parser.add_argument("--events", action="store_true", help="be timed as a GPU is, on a CPU")
args = parser.parse_args()


def told(word):
    return dist.get_rank() == 1 and Path(word).exists()


def pace(*_):
    seconds = LAYER_SECONDS * (4 if told("slow") else 1)
    if ON_GPU:
        torch.cuda._sleep(int(seconds * 1.5e9))
    else:
        time.sleep(seconds)
    while told("hang"):
        time.sleep(0.05)


def build():
    config = TransformerConfig(
        num_layers=3,
        hidden_size=16,
        num_attention_heads=2,
        tensor_model_parallel_size=args.shards,
        pipeline_model_parallel_size=args.stages,
        num_layers_in_last_pipeline_stage=1 if args.stages > 1 else None,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        deallocate_pipeline_outputs=True,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    model = GPTModel(
        config,
        gpt_layer_specs.get_gpt_layer_local_spec(),
        vocab_size=128,
        max_sequence_length=SEQUENCE,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    ).cuda()
    model.model_type = ModelType.encoder_or_decoder
    for layer in model.decoder.layers:
        layer.register_forward_pre_hook(pace)
    sharing = distributed.DistributedDataParallelConfig()
    return distributed.DistributedDataParallel(config, sharing, model)


def build_optimizer():
    if args.torch_optimizer:
        return torch.optim.SGD(model.parameters(), lr=0.01)
    chain = get_megatron_optimizer(OptimizerConfig(lr=0.01), [model], use_gloo_process_groups=False)
    # A loss scaler's verdict, which needs fp16 and so a GPU. No PyTorch optimizer then steps.
    first = chain.chained_optimizers[0]
    prepare = first.prepare_grads
    first.prepare_grads = lambda: prepare() or step == OVERFLOW_STEP
    return chain


def forward(_, model):
    tokens = torch.randint(128, (1, SEQUENCE)).cuda()
    positions = torch.arange(SEQUENCE)[None].cuda()
    return model(tokens, positions, None, labels=tokens), lambda losses: (losses.mean(), {})


def run_schedule(forward_only):
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=[model],
        num_microbatches=MICRO_BATCHES,
        seq_length=SEQUENCE,
        micro_batch_size=1,
        forward_only=forward_only,
    )


class HostStream:
    """Work runs as it is issued, and Gloo's waits hold the stream up as NCCL's would."""

    device = 0

    def stamp(self):
        now_ms = time.monotonic() * 1000
        return lambda: now_ms


def refuse(*_, **__):
    raise AssertionError("the schedule was to call the autograd engine directly")


if ON_GPU:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if ON_GPU else "gloo")
parallel_state.initialize_model_parallel(args.shards, args.stages, create_gloo_process_groups=False)
tensor_parallel.model_parallel_cuda_manual_seed(1)
torch.autograd.backward = refuse
model = build()
optimizer = build_optimizer()
if args.events:
    from tests.probe import cuda_double

    cuda_double.install(HostStream())
    torch.Tensor.is_cuda = True
unsupervised = types.SimpleNamespace(end_step=lambda: None, phase=contextlib.nullcontext)
step, done = 0, False
with api.training(resumes=True) if args.api else contextlib.nullcontext(unsupervised) as run:
    while not done:
        step += 1
        if step == EVALUATION_STEP:
            with run.phase("evaluation"):
                run_schedule(forward_only=True)
        model.zero_grad_buffer()
        optimizer.zero_grad()
        run_schedule(forward_only=False)
        optimizer.step()
        run.end_step()
        done = torch.tensor(int(Path("finish").exists())).cuda()
        dist.all_reduce(done, dist.ReduceOp.MIN)
print(f"made {step} steps")
dist.destroy_process_group()
