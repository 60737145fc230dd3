"""A hybrid stack that needs no Transformer Engine: `--spec hybrid_layers STACK`."""

from dataclasses import replace

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid import hybrid_block
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

# Up to 0.20, no spec names the stack's last norm.
hybrid_block.TENorm = WrappedTorchNorm
ATTENTION = ("input_layernorm", "self_attention", "self_attn_bda")
MLP = ("pre_mlp_layernorm", "mlp", "mlp_bda")


def part_of(layer, names):
    kept = {name: getattr(layer.submodules, name) for name in names}
    return replace(layer, submodules=TransformerLayerSubmodules(**kept))


STACK = ModuleSpec(
    hybrid_block.HybridStack,
    submodules=hybrid_block.HybridStackSubmodules(
        attention_layer=part_of(get_gpt_layer_local_spec(), ATTENTION),
        mlp_layer=part_of(get_gpt_layer_local_spec(), MLP),
        moe_layer=part_of(get_gpt_layer_local_spec(num_experts=2), MLP),
    ),
)
if hasattr(STACK.submodules, "final_norm"):
    STACK.submodules.final_norm = WrappedTorchNorm
