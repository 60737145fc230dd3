"""A supervisor for Megatron training. Nothing in this package imports torch."""

__version__ = "0.1.0"
