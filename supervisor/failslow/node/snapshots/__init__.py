"""The agent's care of snapshots: copying them to the next node, and storing them."""
