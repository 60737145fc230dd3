"""The checkpoint folder: its lease, its checkpoints and who may publish them."""
