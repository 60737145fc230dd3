"""The supervised loop, written once for every Megatron trainer."""
