"""Grids of runs. Free of torch: each trial is a process of its own."""
