"""The log folder, and the logs and traces of other tools."""
