"""The real controller on a fake clock, against scripted nodes and a scripted disk."""
