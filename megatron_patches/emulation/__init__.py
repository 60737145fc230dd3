"""Megatron on a CPU. Only `entry/adapters.py` imports it."""
