"""A rank's weights and optimizer state, under names that do not depend on the split of layers."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel

from megatron_patches.distributed.topology import blocks

_GROUP_SETTINGS = ("max_lr", "min_lr", "betas", "eps")


class Piece(NamedTuple):
    """Elements `start` onwards of a flattened tensor. The distributed optimizer holds parts."""

    name: str
    start: int
    tensor: torch.Tensor


class TrainingState:
    def __init__(self, chunks: Sequence[torch.nn.Module], optimizer: Any) -> None:
        (self._model,) = chunks
        while hasattr(self._model, "module"):
            self._model = self._model.module
        paths = {module: path for path, module in self._model.named_modules()}
        self._layer_names = {
            f"{paths[layer]}.": f"{paths[block]}.layers.{layer.layer_number}."
            for block in blocks(chunks)
            for layer in block.layers
        }
        chained = getattr(optimizer, "chained_optimizers", [optimizer])
        self._optimizers = [o for o in chained if getattr(o, "optimizer", None) is not None]

    def pieces(self) -> list[Piece]:
        """The live tensors. Optimizer state that no step has made yet is made now, as zeros."""
        pieces = [
            Piece(self._name(name), 0, tensor)
            for name, tensor in self._model.state_dict().items()
            if isinstance(tensor, torch.Tensor) and not name.endswith("_extra_state")
        ]
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        for optimizer in self._optimizers:
            if optimizer.init_state_fn:
                optimizer.init_state_fn(optimizer.optimizer, optimizer.config)
            for parameter, master, start in _master_parameters(optimizer):
                name = self._name(names[parameter])
                if master.dtype != parameter.dtype:
                    pieces.append(Piece(f"{name}/master", start, master.detach()))
                state = optimizer.optimizer.state[master]
                pieces += [Piece(f"{name}/{k}", start, v) for k, v in state.items() if k != "step"]
        return pieces

    def size(self) -> int:
        return sum(piece.tensor.nbytes for piece in self.pieces())

    def saved_size(self, replicas: int) -> int:
        """This rank's share of a checkpoint, which holds what replicas have in common once."""
        sharded = any(hasattr(each, "model_param_group_index_map") for each in self._optimizers)
        # Only the optimizer's pieces have a part of their name after the parameter's.
        return sum(
            piece.tensor.nbytes // (1 if sharded and piece.name.count("/") > 1 else replicas)
            for piece in self.pieces()
        )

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
            # PyTorch counts steps with each parameter; Apex and Transformer Engine, in the group.
            if type(inner).__module__.startswith("torch."):
                for state in inner.state.values():
                    state["step"] = torch.tensor(float(step))
            else:
                for group in inner.param_groups:
                    group["step"] = step
            if scale:
                optimizer.grad_scaler.load_state_dict(scale)
        restore_rng(scalars["rng"])

    def _name(self, local_name: str) -> str:
        prefix = next((path for path in self._layer_names if local_name.startswith(path)), "")
        name = self._layer_names.get(prefix, "") + local_name.removeprefix(prefix)
        return f"{parallel_state.get_tensor_model_parallel_rank()}/{name}"


def _master_parameters(optimizer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    """Each model parameter, the tensor that the optimizer steps for it, and where that starts."""
    groups = optimizer.optimizer.param_groups
    if hasattr(optimizer, "model_param_group_index_map"):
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


def capture_rng() -> dict[str, Any]:
    """Only tensors and plain values, so that it loads without unpickling any class."""
    name, keys, *rest = np.random.get_state()
    tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(),
        "tracked": {
            name: state.get_state() if isinstance(state, torch.Generator) else state
            for name, state in tracked.items()
        },
    }


def restore_rng(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    torch.cuda.set_rng_state(state["cuda"])
    tracker = tensor_parallel.get_cuda_rng_tracker()
    tracked = tracker.get_states()
    for name, saved in state["tracked"].items():
        if isinstance(tracked.get(name), torch.Generator):
            tracked[name].set_state(saved)
        else:
            tracked[name] = saved
    tracker.set_states(tracked)
