"""Whole commands on each kind of data, beside the script that one would write without this product."""
