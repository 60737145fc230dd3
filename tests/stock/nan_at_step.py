"""Run the unchanged pretrain_gpt.py beside it on the path, with one step's loss made NaN.

NAN_STEP names the step. With NAN_ONCE, only the first generation meets it.
"""

import os
import runpy

import torch
from megatron.core.models.gpt import GPTModel
from megatron.training import get_args, pretrain  # noqa: F401

forward = GPTModel.forward


def poisoned(model, *args, **kwargs):
    output = forward(model, *args, **kwargs)
    over = os.environ.get("NAN_ONCE") and os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
    due = model.training and get_args().curr_iteration + 1 == int(os.environ["NAN_STEP"])
    return output * torch.nan if due and model.post_process and not over else output


GPTModel.forward = poisoned
runpy.run_module("pretrain_gpt", run_name="__main__")
