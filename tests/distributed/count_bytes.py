"""Counts what one rank hands to collectives in a step, against the formula of docs/distributed.md."""

from collections import Counter

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from moco.build import build_trainer
from moco.distributed.job import join
from tests.helpers import CPU, config

counted = Counter()


def count(name, position):
    original = getattr(dist, name)

    def counting(*arguments, **options):
        counted[name] += arguments[position].nbytes
        return original(*arguments, **options)

    setattr(dist, name, counting)


with join(CPU) as job:
    learner = build_trainer(config("staleness.every=0"), CPU, job).learner
    learner._parallel.register_comm_hook(None, allreduce_hook)  # so that gradients pass through dist.all_reduce
    for name, position in (("all_reduce", 0), ("all_gather", 1), ("all_to_all_single", 1), ("broadcast", 0)):
        count(name, position)
    for batch in learner.batches.stream(range(3), 2):
        batch.logged = False
        counted.clear()
        learner.step(batch)
    parameters = sum(parameter.numel() for parameter in learner.method.encoder.parameters())
    channels, local, dim, view = 16 + 32 + 64 + 128, 32 // 2, 128, 16 * 16
    expected = {
        "all_reduce": 4 * (parameters + 4 * channels),
        "all_gather": 4 * local * dim,
        "all_to_all_single": 4 * local * view,
    }
    assert counted == expected, (counted, expected)
    print("bytes match")
