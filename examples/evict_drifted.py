"""Drop the keys that have drifted most, not the oldest. Every step encodes each stored key's group again.

moco train digits --plugin examples/evict_drifted.py queue.evict=drifted
"""

import torch.nn.functional as F

import moco


@moco.register("eviction", "drifted")
def drifted(entries, features, present):
    """A score for each entry: the highest leave."""
    fresh = present.encode(entries)  # (M, D): the same views, by today's key encoder
    return 1 - F.cosine_similarity(features, fresh)
