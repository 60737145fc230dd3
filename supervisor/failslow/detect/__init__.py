"""Measurements in, episodes out. Nothing here touches a file, a clock or a process."""
