"""Stored features: the queue, the bucket, their staleness and its cures."""
