"""Nearest neighbours as positives (NNCLR, Dwibedi et al., 2021), on MoCo's queue.

Each key gives way to the stored key nearest to it, which is another sample's. The queue also holds the negatives here,
where the paper takes the batch's.

    moco train fashion --plugin examples/neighbours.py method.loss=neighbours neighbours.share=0.5
"""

import torch
import torch.nn.functional as F

import moco


@moco.register("loss", "neighbours")
def neighbours(queries, keys, candidates, temperature, *, share: float = 1.0):
    """`share` of the queries get a neighbour, and the others keep their own key."""
    allowed = candidates.allowed  # (B, K)
    nearest = (keys @ candidates.features.T).masked_fill(~allowed, -torch.inf).argmax(1)
    swapped = allowed.any(1) & (torch.rand(len(keys), device=keys.device) < share)  # the step seeds this draw
    positives = torch.where(swapped[:, None], candidates.features[nearest], keys)
    is_positive = swapped[:, None] & (candidates.rows == nearest[:, None])
    negatives = (queries @ candidates.features.T).masked_fill(~allowed | is_positive, -torch.inf)
    logits = torch.cat([(queries * positives).sum(1, keepdim=True), negatives], 1) / temperature
    return F.cross_entropy(logits, torch.zeros_like(nearest), reduction="none")
