"""What to do when a step does not fit in memory."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from moco.distributed.collectives import as_one_process, my_share, world_size
from moco.errors import MocoError, first_line
from moco.training.step import Learner


def _fits(learner: Learner, ids: np.ndarray, rows: int) -> bool:
    """Whether each view with a gradient goes forward and back, `rows` at a time, while all views are held."""
    method, planner, encoder = learner.method, learner.planner, learner.method.encoder
    seeds = {view: planner.seeds(0, view)[: len(ids)] for view in sorted({*method.views, *method.key_views})}
    encoder.micro_batch = rows
    try:
        views = dict(zip(seeds, planner.source.views(ids, seeds)))
        outputs = [encoder(views[view], seeds[view], view).sum() for view in method.views]
        learnt = [weight for weight in encoder.parameters() if weight.requires_grad]
        torch.autograd.grad(outputs, learnt, allow_unused=True)
    except torch.OutOfMemoryError:
        return False
    return True


def micro_batch_that_fits(learner: Learner) -> int | None:
    """Halves it, down to one group. This rank tries alone, and the learner is of no use afterwards."""
    encoder, planner = learner.method.encoder.train(), learner.planner
    ids, group = planner.order.ids(0)[my_share(planner.size)], encoder.group_size
    unit = group if encoder.needs_whole_groups else 1
    rows = min(encoder.micro_batch or len(ids), len(ids))
    with as_one_process():
        while rows := rows // 2 // unit * unit:
            gc.collect()
            if _fits(learner, ids, rows):
                return rows
    return None


class GraphsTookTheMemory(MocoError):
    """Despite the estimate that `Capture` makes before it records. One process can start again without them."""


@contextmanager
def explaining_memory(learner: Learner) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        if learner.capture.has_recorded:
            # Other ranks may be inside a collective, from which they cannot be called back.
            kind = MocoError if learner.capture.required or world_size() > 1 else GraphsTookTheMemory
            raise kind("Out of memory beside the CUDA graphs. Set train.graph=false.") from error
        traceback.clear_frames(error.__traceback__)
        learner.optimizer.inner.zero_grad()
        rows = micro_batch_that_fits(learner)
        advice = "No train.micro_batch fits either. Lower model.bn_group, data.size or train.batch_size, or store less."
        if rows:
            advice = f"Add train.micro_batch={rows}, which fitted in a trial and leaves the result as it is."
        raise MocoError(f"Out of memory. {advice}\n{first_line(error)}") from error
