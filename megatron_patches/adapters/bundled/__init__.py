"""The bundled GPT trainer, built from megatron-core's own parts."""
