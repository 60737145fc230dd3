"""Supervise an unchanged script that calls Megatron-Bridge's `pretrain` or `finetune`."""
