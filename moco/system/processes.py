"""What a launcher such as torchrun says of this process, known before torch is loaded."""

import os


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
