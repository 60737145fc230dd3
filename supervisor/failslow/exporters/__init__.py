"""Prometheus, TensorBoard and Weights & Biases."""
