"""Metrics on frozen features."""
