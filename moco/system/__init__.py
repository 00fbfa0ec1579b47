"""The machine: files, signals, devices, and the parts of torch that may change."""
