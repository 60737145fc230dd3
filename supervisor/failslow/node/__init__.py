"""The agent on each node: starts, watches and reaps workers."""
