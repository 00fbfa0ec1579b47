import math

import torch
import torch.nn.functional as F

from moco.losses import infonce, tiles
from moco.losses.candidates import Candidates, Selection, Tags


def problem(filled):
    queries, keys, stored = (F.normalize(torch.randn(rows, 6, dtype=torch.float64)) for rows in (5, 5, 700))
    tags, own = Tags.of(stored, torch.randint(9, (700,))), Tags.of(queries, torch.arange(5))
    return queries.requires_grad_(), keys, Candidates(stored, tags, own, Selection(same_id=True), torch.tensor(filled))


def test_soft_targets_in_tiles_are_the_cross_entropy_of_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_TILE_ELEMENTS", 5 * 256)
    queries, keys, candidates = problem(650)
    logits, ranked = ((x @ candidates.features.T).masked_fill(~candidates.allowed, -1e9) for x in (queries, keys))
    logits = torch.cat([(queries * keys).sum(1, keepdim=True), logits], 1)
    expected = F.cross_entropy(logits / 0.1, F.pad(0.3 * (ranked / 0.05).softmax(1), (1, 0), value=0.7))
    found = infonce.sce(queries, keys, candidates, 0.1, 0.05, 0.3)
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, queries)] for loss in (found, expected)))


def test_an_empty_queue_gives_no_loss_and_no_gradient():
    queries, keys, candidates = problem(0)
    loss = infonce.sce(queries, keys, candidates, 0.1, 0.05, 0.3)
    assert math.isclose(loss.item(), 0, abs_tol=1e-12) and torch.autograd.grad(loss, queries)[0].abs().max() < 1e-12
