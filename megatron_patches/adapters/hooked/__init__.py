"""What the adapters share that hook a trainer from outside: Megatron-LM and Megatron-Bridge."""
