from dataclasses import replace

import pytest
import torch

from moco.losses.candidates import Candidates, Selection, Tags
from moco.losses.in_batch import against_given, in_batch
from moco.losses.stats import LossStats


@pytest.mark.parametrize("choice", [{}, {"count": 3}, {"count": 2, "mined": True, "positive_margin": 0.1}])
def test_it_is_the_whole_matrix_with_the_batchs_keys_masked(choice):
    queries, features = (torch.randn(rows, 5, dtype=torch.float64, requires_grad=True) for rows in (4, 20))
    tags, own = Tags(torch.randint(-1, 9, (20, 2)), torch.randint(3, (20,))), torch.arange(4, 8)
    priority = torch.randperm(20).double() if choice == {"count": 3} else None
    both = Candidates(
        features, tags, tags[own], Selection(True, **choice), torch.tensor(18), own=own, priority=priority
    )
    ours, whole = replace(both, stats=LossStats(True)), replace(both, stats=LossStats(True), offered=both.rows >= 8)
    found = [
        (loss, torch.autograd.grad(loss, (queries, features)), candidates.stats.metrics(1))
        for loss, candidates in ((against_given(queries, ours, 8, 0.5), ours), (in_batch(queries, whole, 0.5), whole))
    ]
    torch.testing.assert_close(*found)
