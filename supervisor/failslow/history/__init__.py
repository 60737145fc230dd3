"""A run's steps, failures and losses of time, read from its log folder."""
