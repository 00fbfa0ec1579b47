"""From rows to views, for each kind of data."""
