"""What runs of earlier formats know of their data, as the migration gives it."""

from moco.config.parse import as_saved
from moco.data.known import Known
from moco.runs.migrations import with_explicit_data


def known_from(settings, *inputs, **more):
    """`inputs` are as a checkpoint of format 1 or 2 has them: only those of format 2 have a `data_fingerprint`."""
    return Known.from_saved(with_explicit_data({"format": 2, "config": as_saved(settings), "inputs": inputs, **more}))
