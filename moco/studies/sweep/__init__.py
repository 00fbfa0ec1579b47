"""Grids of runs. Each trial is a process of its own."""
