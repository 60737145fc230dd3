"""The training state: its names, and how it is kept and moved."""
