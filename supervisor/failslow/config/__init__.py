"""Settings, cluster discovery and validation."""
