"""State that Transformer Engine keeps outside parameters and buffers.

Written from its source, 2.9 to 2.18. Tests run its Python over a stub of its kernels.
"""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from megatron_patches.patching.functions import optional
from megatron_patches.state.names import Place
from megatron_patches.state.shards import Shard

# 0.11 has only `is_float8tensor`, and that elsewhere.
_FP8 = optional("megatron.core.fp8_utils") or optional("megatron.core.utils")
is_in_fp8 = _FP8.is_float8tensor
_DIRECTIONS = ("scaling_fwd", "scaling_bwd")
# Matrix products in a module, where not one. It declares them only in its first pass.
_PRODUCTS = {"LayerNormMLP": 2, "DotProductAttention": 3}


class Fp8Scales:
    """Delayed scaling's factors and their history, which `_extra_state` holds only as a pickle."""

    def __init__(self, places: Sequence[Place], config: Any) -> None:
        self._config = config
        delayed = (
            getattr(config, "fp8", None) and getattr(config, "fp8_recipe", "delayed") == "delayed"
        )
        self._places = [place for place in places if delayed and hasattr(place.module, "fp8_meta")]

    def shards(self) -> Iterator[Shard]:
        for place in self._places:
            module: Any = place.module
            if not hasattr(_FP8, "get_fp8_recipe"):
                raise ValueError("before Megatron 0.14, a new model has no room for FP8's scales")
            if not module.fp8_meta_tensors_initialized:
                # As when it loads a checkpoint. Its first pass then keeps these tensors.
                recipe = _FP8.get_fp8_recipe(self._config)
                module.fp8_meta.update(recipe=recipe, num_gemms=_products(module))
                module.init_fp8_meta_tensors(recipe)
            for direction in _DIRECTIONS:
                for key in ("scale", "amax_history"):
                    if (tensor := getattr(module.fp8_meta[direction], key, None)) is not None:
                        yield place.own(f"{direction}.{key}", tensor)

    def misses(self, module: Any) -> bool:
        """Whether it has a history for which a new model would have no room."""
        metas = [vars(module).get("fp8_meta"), *(vars(module).get("_fp8_metas") or {}).values()]
        scalings = (meta.get(direction) for meta in metas if meta for direction in _DIRECTIONS)
        if not any(hasattr(scaling, "amax_history") for scaling in scalings):
            return False
        carried = any(place.module is module for place in self._places)
        return not carried or module.fp8_meta["num_gemms"] != _products(module)


def _products(module: Any) -> int:
    kinds = (
        _PRODUCTS[kind.__name__] for kind in type(module).__mro__ if kind.__name__ in _PRODUCTS
    )
    return getattr(module, "num_gemms", next(kinds, 1))


def is_engine_module(module: torch.nn.Module) -> bool:
    return hasattr(module, "fp8_meta") or hasattr(module, "_fp8_metas")


def forget_modules(modules: Sequence[torch.nn.Module]) -> None:
    """It lists every module's history for good, and reduces them all after each pass."""
    if any(map(is_engine_module, modules)):
        importlib.import_module("transformer_engine.pytorch.fp8").FP8GlobalStateManager.reset()
    for module in modules:
        getattr(module, "_fp8_workspaces", {}).clear()


def make_adam_state(adam: Any) -> None:
    """Megatron's own function for it omits the argument for the masters' remainders."""
    for group in adam.param_groups:
        for weight in group["params"]:
            if not adam.state[weight]:
                remainders = adam.store_param_remainders and weight.dtype == torch.bfloat16
                adam.initialize_state(weight, remainders)


def is_scaled(adam: Any, key: str) -> bool:
    return getattr(adam, "name_to_dtype_map", {}).get(key) in (torch.float16, torch.uint8)


class ScaledMoment(NamedTuple):
    """What the precision-aware optimizer keeps for one slice in FP16 or FP8."""

    adam: Any
    master: torch.Tensor
    key: str

    def shards(self, place: Shard) -> list[Shard]:
        """`place` gives their name, offset and holders."""
        elements, factor = self._tensors()
        return [place._replace(tensor=elements, scaled=self), place.factor(place.start, factor)]

    def assign(self, values: torch.Tensor) -> None:
        self.adam.set_scaled_state(self.master, self.key, values.to(self.master.device))

    def apply_factors(self, starts: Sequence[int], factors: Sequence[torch.Tensor]) -> None:
        """Parts of several slices are rounded again under one factor, as each step does."""
        _, own = self._tensors()
        if len(factors) == 1:
            own.copy_(factors[0].view_as(own))
            return
        own.fill_(1)
        values = self.adam.get_unscaled_state(self.master, self.key)
        for part, factor in zip(values.view(-1).tensor_split(starts[1:]), factors, strict=True):
            part.mul_(float(factor))
        self.assign(values)

    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Whatever else it has of the factor, each step makes anew."""
        state = self.adam.state[self.master][self.key]
        if self.adam.name_to_dtype_map[self.key] == torch.uint8:
            return state._data, state._scale_inv
        return state, self.adam._scales[self.master][self.key]
