"""Where a worker begins. Each of these picks an adapter."""
