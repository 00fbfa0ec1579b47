"""Hard-negative mixing (MoCHi, Kalantidis et al., 2020): more negatives, made from each query's hardest.

moco train fashion --plugin examples/mixing.py method.loss=mixing mixing.hardest=256
"""

import torch
import torch.nn.functional as F

import moco


@moco.register("loss", "mixing")
def mixing(queries, keys, candidates, temperature, *, hardest: int = 64, pairs: int = 32, with_query: int = 8):
    """Among the `hardest` negatives, `pairs` are mixed with each other and `with_query` with the query itself."""
    count, device = len(queries), queries.device
    stored = (queries @ candidates.features.T).masked_fill(~candidates.allowed, -torch.inf)  # (B, K)
    with torch.no_grad():
        pool = stored.topk(min(hardest, stored.shape[1])).indices
        real = candidates.allowed.sum(1, keepdim=True).clamp_max(pool.shape[1])  # fewer while the queue fills

        def draw(number):  # (B, number, D); the step seeds these draws
            places = (torch.rand(count, number, device=device) * real).long()
            return candidates.features[pool.gather(1, places)]

        among = torch.lerp(draw(pairs), draw(pairs), torch.rand(count, pairs, 1, device=device))
        nearer = torch.lerp(draw(with_query), queries[:, None], torch.rand(count, with_query, 1, device=device) / 2)
        mixed = F.normalize(torch.cat([among, nearer], 1), dim=2)
    made = (mixed @ queries[:, :, None]).squeeze(2).masked_fill(real == 0, -torch.inf)
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), stored, made], 1) / temperature
    return F.cross_entropy(logits, torch.zeros(count, dtype=torch.long, device=device), reduction="none")
