"""Losses whose negatives are the rest of the batch. Similarity is the cosine."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moco.losses.labelled import supcon
from moco.losses.logits import check_temperature, cosines


def _diagonal_loss(logits: Tensor) -> Tensor:
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def in_batch(anchors: Tensor, candidates: Tensor, temperature: float) -> Tensor:
    """SimCSE and multiple-negatives ranking: row i of `candidates` is anchor i's positive, the rest negatives."""
    check_temperature(temperature)
    return _diagonal_loss(cosines(anchors, candidates) / temperature)


def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """SimCLR, averaged over all 2N anchors."""
    samples = torch.arange(len(first), device=first.device)
    return supcon(torch.cat([first, second]), samples.repeat(2), temperature)


def moco_v3_loss(queries: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor], temperature: float) -> Tensor:
    """Each view's queries against the other view's keys, times 2τ as the published learning rates assume."""
    return 2 * temperature * (in_batch(queries[0], keys[1], temperature) + in_batch(queries[1], keys[0], temperature))


def clip_loss(images: Tensor, texts: Tensor, log_scale: Tensor) -> Tensor:
    """Both directions, at temperature exp(−log_scale)."""
    logits = cosines(images, texts) * log_scale.exp()
    return (_diagonal_loss(logits) + _diagonal_loss(logits.T)) / 2
