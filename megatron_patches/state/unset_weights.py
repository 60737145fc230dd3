"""Build a model without drawing weights that are about to be overwritten."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from megatron.core.tensor_parallel import layers

_CPU_INIT = "_initialize_affine_weight_cpu"


@contextlib.contextmanager
def unset_weights() -> Iterator[None]:
    """Megatron's `perform_initialization=False` would not do.

    In 0.16 that also leaves out the marks of tensor parallelism, so that gradients are clipped by
    the norm of only one rank's share.
    """
    signature = inspect.signature(getattr(layers, _CPU_INIT))

    def only_mark(*args: Any, **kwargs: Any) -> None:
        """It would make each weight whole, and then copy this rank's part twice."""
        given = signature.bind(*args, **kwargs).arguments
        if not given.get("skip_set_tensor_parallel_attributes"):
            layers.set_tensor_model_parallel_attributes(
                given["weight"], True, given["partition_dim"], given.get("stride", 1)
            )

    with (
        # Configs hold on to `normal_` itself, which looks this up at each call.
        mock.patch.object(torch.nn.init, "_no_grad_normal_", lambda t, *_, **__: t, create=True),
        mock.patch.object(layers, _CPU_INIT, only_mark),
    ):
        yield
