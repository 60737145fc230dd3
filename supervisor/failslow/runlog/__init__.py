"""Writing the log folder."""
