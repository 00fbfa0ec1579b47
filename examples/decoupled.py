"""The decoupled contrastive loss (Yeh et al., 2022): the positive leaves the denominator.

moco train fashion --plugin examples/decoupled.py method.loss=decoupled decoupled.sigma=0.5
"""

import torch

import moco


@moco.register("loss", "decoupled", capturable=True)
def decoupled(queries, keys, candidates, temperature, *, sigma: float | None = None):
    """With `sigma`, a positive that is far from its query weighs more. The weights average to 1 over the batch."""
    similarity = (queries * keys).sum(1)  # (B,)
    pull = similarity / temperature
    if sigma is not None:
        closeness = similarity.detach() / sigma
        everyone = moco.gather(closeness)  # (N,), of all processes
        pull = pull * (2 - len(everyone) * (closeness - everyone.logsumexp(0)).exp())
    allowed = candidates.allowed  # (B, K)
    logits = (queries @ candidates.features.T / temperature).masked_fill(~allowed, torch.finfo(queries.dtype).min)
    return torch.where(allowed.any(1), logits.logsumexp(1) - pull, 0)  # the first step has no negatives
