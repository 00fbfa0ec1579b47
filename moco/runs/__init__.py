"""A run on disk, and the way from settings to one."""
