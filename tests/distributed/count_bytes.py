"""Counts what one rank hands to collectives in a step, against the formula of docs/gpu.md."""

from collections import Counter
from pathlib import Path

import torch.distributed as dist

from moco.distributed.job import join
from moco.runs.build import build_trainer
from tests.helpers import CPU, config, image_folder

counted = Counter()


def count(name, position):
    original = getattr(dist, name)

    def counting(*arguments, **options):
        counted[name] += arguments[position].nbytes
        return original(*arguments, **options)

    setattr(dist, name, counting)


with join(CPU) as job:
    job.on_leader(lambda: image_folder(Path("images")))
    for name, position in (("all_reduce", 0), ("all_gather", 1), ("all_to_all_single", 1), ("broadcast", 0)):
        count(name, position)
    for streamed in (False, True):
        images = f"data.name=folder data.root=images data.stream={streamed} staleness.every=0"
        learner = build_trainer(config(images), CPU, job).learner
        for plan in learner.plans(range(3)):
            plan.logged = False
            learner.step(plan)
            found = dict(counted)
            counted.clear()
        parameters = sum(parameter.numel() for parameter in learner.method.encoder.parameters())
        channels, local, dim, view = 16 + 32 + 64 + 128, 32 // 2, 128, 3 * 16 * 16
        expected = {"all_reduce": 4 * (parameters + 4 * channels), "all_gather": 4 * local * dim}
        assert found == expected | ({"all_to_all_single": local * view} if streamed else {}), (found, expected)
    print("bytes match")
