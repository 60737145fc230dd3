"""Let Megatron, which assumes CUDA, run on a CPU. Never applied where a GPU is in use."""

import collections
import contextlib
import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from failslow.system import heap
from megatron_patches.emulation import gloo, packages
from megatron_patches.patching.functions import replace, returning
from megatron_patches.patching.import_hook import after_import

_FACTORIES = (
    "arange",
    "as_tensor",
    "empty",
    "empty_like",
    "full",
    "ones",
    "ones_like",
    "rand",
    "randn",
    "tensor",
    "zeros",
    "zeros_like",
)
_CPU = torch.device("cpu")


class _Stream:
    """A CPU runs everything in order, so there is never anything to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    synchronize = wait_stream = wait_event = __init__

    def record_event(self) -> "_Stream":
        return self


def _is_cuda(device: Any) -> bool:
    return isinstance(device, int) or (device is not None and str(device).startswith("cuda"))


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return redirected


@functools.cache
def redirect_cuda() -> None:
    """Call before Megatron is imported. Its modules are mended as they are."""
    packages.avoid_gpu_code()
    # Dynamo lists torch's own factories at import, so it must see them unwrapped.
    import torch._dynamo

    for name in _FACTORIES:
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.nn.Module.cuda = lambda self, *args, **kwargs: self

    # The optimizer asserts CUDA's type names.
    cpu_type = torch.Tensor.type
    torch.Tensor.type = lambda self, *args, **kwargs: (
        cpu_type(self, *args, **kwargs)
        if args or kwargs
        else cpu_type(self).replace("torch.", "torch.cuda.")
    )

    cuda = torch.cuda
    cuda.current_device = returning(_CPU)
    cuda.synchronize = cuda.set_device = cuda.empty_cache = returning(None)
    cuda.Stream = _Stream
    cuda.current_stream = cuda.default_stream = returning(_Stream())
    cuda.stream = returning(contextlib.nullcontext())
    cuda.is_current_stream_capturing = returning(False)
    cuda.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    cuda.set_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    cuda.manual_seed = torch.default_generator.manual_seed

    _mend("tensor_parallel.random", _share_generator)
    # Some releases leave this undefined without Transformer Engine.
    _mend(
        "transformer.moe.moe_utils", lambda found: vars(found).setdefault("te_general_gemm", None)
    )
    _mend("transformer.moe.token_dispatcher", _allow_experts)
    _mend("transformer.torch_norm", _complete_norms)
    _mend("models.common.embeddings.rotary_pos_embedding", _name_the_cpu)
    heap.keep_freed_memory()
    gloo.use_one_thread_per_group()


def _mend(module: str, mend: Callable[[Any], object]) -> None:
    name = f"megatron.core.{module}"
    after_import(name, lambda: mend(sys.modules[name]), in_forks=True)


def _share_generator(random: Any) -> None:
    replace(random, "_get_cuda_rng_state", torch.cuda.get_rng_state)
    replace(random, "_set_cuda_rng_state", torch.cuda.set_rng_state)
    # The two generators are one here, so this warning would come with every dropout.
    random.logging.getLogger(random.__name__).addFilter(
        lambda record: "CPU RNG state changed" not in record.getMessage()
    )


def _name_the_cpu(module: Any) -> None:
    """It asks for `torch.device("cuda", current_device())`, and that is no number here."""
    module.torch = types.ModuleType("torch")
    vars(module.torch).update(__getattr__=functools.partial(getattr, torch), device=returning(_CPU))


def _allow_experts(token_dispatcher: Any) -> None:
    # Megatron converts only what it moves, and collectives take no tensor for their sizes.
    def moved(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    token_dispatcher.maybe_move_tensor_to_cpu = moved


class _ZeroCentredNorm(torch.nn.Module):
    """What --apply-layernorm-1p asks for: the weight is stored less 1."""

    def __init__(self, plain: torch.nn.Module) -> None:
        super().__init__()
        self.eps, self.weight, self.bias = plain.eps, plain.weight, getattr(plain, "bias", None)
        torch.nn.init.zeros_(self.weight)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        shape, weight = self.weight.shape, self.weight + 1
        if self.bias is None:
            return torch.nn.functional.rms_norm(hidden, shape, weight, self.eps)
        return torch.nn.functional.layer_norm(hidden, shape, weight, self.bias, self.eps)


def _complete_norms(torch_norm: Any) -> None:
    """Megatron refuses PyTorch's norms with sequence parallelism or a zero-centred weight."""
    build = torch_norm.WrappedTorchNorm.__new__

    def build_complete(cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        plain = copy.copy(config)
        plain.sequence_parallel = plain.layernorm_zero_centered_gamma = False
        norm = build(cls, plain, *args, **kwargs)
        if config.layernorm_zero_centered_gamma:
            norm = _ZeroCentredNorm(norm)
        # This mark has their gradients summed over the sequence.
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm

    torch_norm.WrappedTorchNorm.__new__ = build_complete


def report_one_device() -> None:
    """`megatron.training` makes its process groups only if it counts a GPU, and logs its memory."""
    cuda = torch.cuda
    cuda.device_count = returning(1)
    cuda.get_device_properties = returning(types.SimpleNamespace(major=0, minor=0))
    cuda.memory_stats = lambda *args, **kwargs: collections.defaultdict(int)
    for name in ("allocated", "reserved"):
        setattr(cuda, f"memory_{name}", returning(0))
        setattr(cuda, f"max_memory_{name}", returning(0))
    cuda.device_memory_used = returning(0)


def prepare_megatron_lm() -> None:
    """Call once `megatron.training` has been imported."""
    from megatron.training import initialize, training

    redirect_cuda()
    report_one_device()
    # The script may have imported Megatron, and so marked functions for compiling, before that.
    torch.compiler.set_stance("force_eager")
    for name in ("set_jit_fusion_options", "warmup_training_kernels"):
        if hasattr(training, name):
            setattr(training, name, returning(None))
    if hasattr(initialize, "fused_kernels"):
        initialize.fused_kernels.load = returning(None)


def prepare_bridge() -> None:
    """Call once its `pretrain` has been imported."""
    vars(sys.modules["megatron.bridge.training.setup"])["set_jit_fusion_options"] = returning(None)
