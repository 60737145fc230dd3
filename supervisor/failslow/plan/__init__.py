"""Episodes and measured costs in, a plan and its reason out. No processes, clocks or files."""
