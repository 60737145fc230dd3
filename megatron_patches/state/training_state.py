"""All that a rank needs to train on: its named shards, and a few values that stay with it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from megatron_patches.state.names import model_shards
from megatron_patches.state.rng import capture_rng, restore_rng
from megatron_patches.state.shards import Shard

_GROUP_SETTINGS = ("max_lr", "min_lr", "betas", "eps")


class TrainingState:
    def __init__(self, chunks: Sequence[torch.nn.Module], optimizer: Any) -> None:
        self._chunks, self._optimizers = chunks, list(_unchained(optimizer))

    def shards(self) -> list[Shard]:
        """The live tensors. State that Megatron can make before a step is made now, as zeros.

        Raises ValueError for state that can have no name.
        """
        shards = model_shards(self._chunks)
        weights = {shard.tensor: shard for shard in shards}
        for optimizer in self._optimizers:
            if optimizer.init_state_fn:
                optimizer.init_state_fn(optimizer.optimizer, optimizer.config)
            shards += _optimizer_shards(optimizer, weights)
        return shards

    def size(self) -> int:
        return sum(shard.tensor.nbytes for shard in self.shards())

    def saved_size(self) -> int:
        """This rank's share of a checkpoint, which holds what replicas have in common once."""
        return sum(shard.tensor.nbytes // shard.copies for shard in self.shards())

    def has_optimizer_state(self) -> bool:
        return any(any(optimizer.optimizer.state.values()) for optimizer in self._optimizers)

    def make_optimizer_state(self) -> None:
        """For optimizers that make theirs only in a step. It may spoil the weights."""
        for optimizer in self._optimizers:
            inner = optimizer.optimizer
            if optimizer.init_state_fn or any(inner.state.values()):
                continue
            masters = [master for group in inner.param_groups for master in group["params"]]
            for master in masters:
                master.grad = torch.zeros_like(master)
            inner.step()
            for master in masters:
                master.grad = None

    def scalars(self) -> dict[str, Any]:
        """The rest of the state, which stays with the rank whichever layers it gets."""
        steps = [
            int(holder["step"])
            for inner in (optimizer.optimizer for optimizer in self._optimizers)
            for holder in (*inner.param_groups, *itertools.islice(inner.state.values(), 1))
            if "step" in holder
        ]
        scalers = (getattr(optimizer, "grad_scaler", None) for optimizer in self._optimizers)
        return {
            "optimizer_step": max(steps, default=0),
            "loss_scale": [scaler.state_dict() if scaler else None for scaler in scalers],
            # A checkpoint's values replace those of the arguments. All stages have the same groups.
            "group_settings": [
                [{key: group[key] for key in _GROUP_SETTINGS if key in group} for group in groups]
                for groups in (optimizer.optimizer.param_groups for optimizer in self._optimizers)
            ],
            "rng": capture_rng(),
        }

    def restore_scalars(self, scalars: dict[str, Any]) -> None:
        step = scalars["optimizer_step"]
        for optimizer, scale, settings in zip(
            self._optimizers, scalars["loss_scale"], scalars["group_settings"], strict=True
        ):
            inner = optimizer.optimizer
            if len(settings) == len(inner.param_groups):
                for group, values in zip(inner.param_groups, settings, strict=True):
                    group.update(values)
            _set_step(inner, step)
            if scale:
                optimizer.grad_scaler.load_state_dict(scale)
        restore_rng(scalars["rng"])


def _unchained(optimizer: Any) -> Iterator[Any]:
    """Megatron's optimizers that each wrap one of PyTorch's."""
    if hasattr(optimizer, "chained_optimizers"):
        for part in optimizer.chained_optimizers:
            yield from _unchained(part)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield optimizer


def _is_distributed(optimizer: Any) -> bool:
    return hasattr(optimizer, "model_param_group_index_map")


def _optimizer_shards(optimizer: Any, weights: dict[torch.Tensor, Shard]) -> Iterator[Shard]:
    """Each is named after its weight, and then `/master` or `/` and its key in the state."""
    distributed = _is_distributed(optimizer)
    for parameter, master, start in _master_parameters(optimizer):
        name, _, _, copies = weights[parameter]
        if distributed:
            copies = optimizer.ddp_config.num_distributed_optimizer_instances
        if master.dtype != parameter.dtype:
            yield Shard(f"{name}/master", start, master, copies)
        for key, value in optimizer.optimizer.state.get(master, {}).items():
            if key == "step" or value is None:
                continue
            if not isinstance(value, torch.Tensor):
                raise ValueError(f"{name}/{key} is not a tensor")
            if distributed and value.shape != master.shape:
                raise ValueError(f"{name}/{key} is not divided as its weight is")
            yield Shard(f"{name}/{key}", start, value, copies)


def _master_parameters(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """Each model parameter, the tensor that the optimizer steps for it, and where that starts."""
    groups = optimizer.optimizer.param_groups
    if _is_distributed(optimizer):
        for parameter, (group, index) in optimizer.model_param_group_index_map.items():
            start = optimizer._get_model_param_range_map(parameter)["param"].start
            yield parameter, groups[group]["params"][index], start
        return
    originals = {
        master: parameter
        for parameters, masters in zip(
            getattr(optimizer, "float16_groups", ()),
            getattr(optimizer, "fp32_from_float16_groups", ()),
            strict=True,
        )
        for parameter, master in zip(parameters, masters, strict=True)
    }
    for group in groups:
        for master in group["params"]:
            yield originals.get(master, master), master, 0


def _set_step(inner: torch.optim.Optimizer, step: int) -> None:
    """PyTorch counts steps with each parameter; Apex and Transformer Engine, in the group."""
    # The state that Megatron makes for Adam has no count yet.
    is_adam = isinstance(inner, torch.optim.Adam | torch.optim.AdamW)
    for state in inner.state.values():
        if is_adam or "step" in state:
            plain = isinstance(state.get("step"), int)
            state["step"] = step if plain else torch.tensor(float(step))
    if not type(inner).__module__.startswith("torch."):
        for group in inner.param_groups:
            group["step"] = step
