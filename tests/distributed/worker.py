"""One rank of a test job: runs several small experiments, so that torch is imported once."""

import json
import sys
from pathlib import Path

import pytest
import torch

from moco.distributed import collectives
from moco.training.loop import Trainer
from tests.helpers import run
from tests.recording import take_gpu_path


def main(plan):
    train = Trainer.run

    def keeping_state(self, *arguments, **options):
        train(self, *arguments, **options)
        torch.save(self.learner.state_dict(), f"{out}.rank{collectives.rank()}.pt")

    Trainer.run = keeping_state
    for out, layers in json.loads(Path(plan).read_text()).items():
        with pytest.MonkeyPatch.context() as patch:
            if "replayed" in out:
                take_gpu_path(patch.setattr)
            run(*layers, f"out={out}")


if __name__ == "__main__":
    main(sys.argv[1])
