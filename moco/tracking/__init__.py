"""Where a run reports: its folder, the terminal and W&B. Free of torch."""
