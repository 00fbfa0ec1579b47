"""Checks on a user's parts in the first steps of a launch: that they repeat, and ignore the number of processes."""

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from moco.distributed.collectives import as_one_process, gather, total, world_size
from moco.errors import MocoError
from moco.methods.batch import Batch, BatchInputs
from moco.methods.method import Method, Outcome
from moco.methods.moco import KeyEncoder
from moco.models.encoder import Encoder
from moco.system.seeding import not_repeating, seeded
from moco.training.capture import disagreement, on_host

if TYPE_CHECKING:
    from moco.training.step import Learner

log = logging.getLogger("moco")
CHECKED_STEPS = (0, 2)  # by the third, a store has negatives to offer and something to refresh


def take_twice(learner: "Learner", step: Callable[[], Outcome]) -> Outcome:
    """From the same state. Both takes must leave the same state."""
    before = on_host(learner.state_dict())
    step()
    first = on_host(learner.state_dict())
    learner.load_state_dict(before)
    outcome = step()
    learner.check()
    if disagreement(before, on_host(learner.state_dict()), first, exactly=learner.device.type == "cpu"):
        raise not_repeating(" or ".join(learner.foreign))
    return outcome


def require_settings_used(method: Method, batch: Batch) -> None:
    """After a first step. A user's method could otherwise ignore a setting that its run reports."""
    name, selection = type(method).__name__, method.contrast.selection
    if any(isinstance(module, KeyEncoder) and module.momentum and not module.ever_updated for module in batch.keys):
        raise MocoError(
            f"{name} must call `key_encoder.momentum_update()` in `after_step`, from the first step on. "
            "For the query encoder's own outputs without gradient, set method.momentum=0."
        )
    if (selection.same_label or selection.needs_similarities) and not batch.has_candidates:
        raise MocoError(f"{name} asks for no candidates, so the `negatives.*` settings would be ignored. Unset them.")


def _whole_batch_loss(learner: "Learner", step: int, seed: int) -> float:
    with as_one_process():
        plan = next(learner.plans(range(step, step + 1)))
        plan.logged = False

        def loss(inputs: BatchInputs) -> float:
            with seeded(seed, learner.device):
                batch = Batch.assemble(plan, inputs, learner.planner.source.make)
                return float(learner.forward(batch).loss.detach())

        return learner.capture.once(loss, learner.method.batch_inputs(plan))


def _in_shares(encoder: Encoder, share: int) -> bool:
    """Whether the whole batch can go through the backbone one rank's share at a time, with the same result."""
    return share % encoder.group_size == 0 and not encoder.other_buffers


def loss_in_one_process(learner: "Learner", step: int) -> float | None:
    """What one process would find, leaving all state as it is. None where that is random, or does not fit in memory."""
    before, share = on_host(learner.state_dict()), learner.planner.size // world_size()
    micro_batches = [encoder.micro_batch for encoder in learner.encoders]
    for encoder in learner.encoders:
        if _in_shares(encoder, share):
            encoder.micro_batch = min(encoder.micro_batch or share, share)
    losses = []
    try:
        for seed in (learner.seed(step), 0):
            losses.append(_whole_batch_loss(learner, step, seed))
            learner.load_state_dict(before)
    except torch.OutOfMemoryError:
        log.warning("One process cannot hold the batch, so %s is not compared with one process.", learner.objective)
        learner.load_state_dict(before)
        return None
    finally:
        for encoder, micro_batch in zip(learner.encoders, micro_batches):
            encoder.micro_batch = micro_batch
    # Draws for each query differ with the number of processes, and rightly so.
    return losses[0] if math.isclose(*losses, rel_tol=1e-6) else None


def require_as_one_process(learner: "Learner", outcome: Outcome, expected: float | None) -> None:
    """After the step: its loss must be the `expected` one, and the method's own buffers the same on every rank."""
    learner.check()
    loss, encoder = float(total(outcome.loss)) / world_size(), learner.method.encoder
    tolerance = 5e-4
    if encoder.dtype != torch.float32:
        tolerance = 2e-3 if _in_shares(encoder, learner.planner.size // world_size()) else 3e-2
    problem = None
    if expected is not None and not math.isclose(loss, expected, rel_tol=tolerance, abs_tol=tolerance):
        problem = f"its loss is {loss:.4f} with {world_size()} and {expected:.4f} with one"
    in_encoders = {buffer for one in learner.encoders for buffer in one.buffers()}
    for name, buffer in learner.method.named_buffers():
        if buffer not in in_encoders:
            each = gather(buffer.double()[None])
            if not torch.allclose(each, each[:1], rtol=1e-4, atol=1e-6, equal_nan=True):
                problem = problem or f"its buffer `{name}` differs between them"
    if problem:
        raise MocoError(
            f"The result of {learner.objective} depends on the number of processes: {problem}. Pass whatever compares "
            "or averages samples through moco.gather. If this is meant, register the part with per_process=True."
        )
