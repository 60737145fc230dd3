"""The control plane on node 0: Redis and the controller."""
