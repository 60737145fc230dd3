"""Run the unchanged pretrain_gpt.py on the path, and record what it learns from.

MISWEIGH names a loss, which is then divided by the replica's own count, as it must not be.
Each rank writes the gradients that its optimizers get, and the routers' new biases, to `tensors`.
"""

import collections
import importlib
import os
import runpy
from pathlib import Path

import torch
from megatron.core.pipeline_parallel import schedules
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.multi_token_prediction import MTPLossAutoScaler
from megatron.training import get_args, pretrain  # noqa: F401
from torch.optim.optimizer import register_optimizer_step_pre_hook


def misweigh(loss):
    schedule, weigh = schedules.forward_backward_no_pipelining, schedules.forward_step_calc_loss
    scaler = {"router": MoEAuxLossAutoScaler, "mtp": MTPLossAutoScaler}.get(loss)

    def with_own_count(**arguments):
        own = arguments["num_microbatches"]

        def weigh_wrongly(*args):
            weighed = weigh(*args) if scaler else weigh(*args[:6], own, *args[7:])
            if scaler:
                scaler.set_loss_scale(torch.tensor([1 / own]))
            return weighed

        schedules.forward_step_calc_loss = weigh_wrongly
        return schedule(**arguments)

    schedules.forward_backward_no_pipelining = with_own_count


def record(tensors):
    step = get_args().curr_iteration + 1
    records[step] += 1
    Path("tensors").mkdir(exist_ok=True)
    name = f"tensors/{step}-{torch.distributed.get_rank()}-{records[step]}.pt"
    torch.save([tensor.clone() for tensor in tensors], name)


def record_gradients(optimizer, *_):
    record(each.grad for group in optimizer.param_groups for each in group["params"])


def update_and_record_biases(*args, **kwargs):
    record([biases := update_biases(*args, **kwargs)])
    return biases


records = collections.Counter()
finalizing = importlib.import_module("megatron.core.distributed.finalize_model_grads")
update_biases = finalizing.get_updated_expert_bias
finalizing.get_updated_expert_bias = update_and_record_biases
register_optimizer_step_pre_hook(record_gradients)
if "MISWEIGH" in os.environ:
    misweigh(os.environ["MISWEIGH"])
runpy.run_module("pretrain_gpt", run_name="__main__")
