"""Measuring a rank's time, calls and hardware."""
