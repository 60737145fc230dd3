"""A user's Bridge script, which knows nothing of failslow: `recipe.py [SECTION.NAME=VALUE...]`."""

import without_gpu  # noqa: F401

# isort: split
import ast
import sys

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain


def recipe():
    model = GPTModelProvider(
        num_layers=4,
        hidden_size=32,
        num_attention_heads=2,
        seq_length=16,
        pipeline_model_parallel_size=2,
        pipeline_dtype=torch.float32,
        position_embedding_type="rope",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        transformer_layer_spec=local_layer_spec,
        cross_entropy_loss_fusion=False,
    )
    dataset = config.MockGPTDatasetConfig(
        seq_length=16,
        random_seed=1234,
        dataloader_type="single",
        num_workers=0,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    scheduler = config.SchedulerConfig(
        lr_decay_style="cosine", lr_decay_iters=400, start_weight_decay=0.01, end_weight_decay=0.01
    )
    return config.ConfigContainer(
        model=model,
        dataset=dataset,
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=128),
        train=config.TrainingConfig(train_iters=2000, global_batch_size=16, micro_batch_size=2),
        validation=config.ValidationConfig(eval_iters=1, eval_interval=10),
        optimizer=config.OptimizerConfig(lr=3e-3, min_lr=0.0),
        scheduler=scheduler,
        checkpoint=config.CheckpointConfig(save="saved", save_interval=1000),
        logger=config.LoggerConfig(log_interval=1),
    )


if __name__ == "__main__":
    job = recipe()
    for override in sys.argv[1:]:
        path, _, value = override.partition("=")
        section, _, name = path.partition(".")
        setattr(getattr(job, section), name, ast.literal_eval(value))
    pretrain(job, forward_step)
