"""Sources of samples, and the pure functions that turn a step into a batch."""
