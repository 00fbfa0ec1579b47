"""One rank of a test job: runs several small experiments, so that torch is imported once."""

import json
import sys
from pathlib import Path

import pytest
import torch

from moco.config import plugins
from moco.distributed import collectives
from moco.distributed.job import join
from moco.errors import MocoError
from moco.runs.build import build_trainer
from moco.training.loop import Trainer
from tests.helpers import CPU, config, run, take_steps
from tests.recording import take_gpu_path


def expect_refusal(layers, out):
    """Outside `run`, where an error would end the job."""
    with join(CPU) as job, pytest.raises(MocoError) as error:
        take_steps(build_trainer(config(*layers), CPU, job), 3)
    Path(f"{out}.error").write_text(str(error.value))


def main(plan, *files):
    plugins.load(files)
    train = Trainer.run

    def keeping_state(self, *arguments, **options):
        train(self, *arguments, **options)
        torch.save(self.learner.state_dict(), f"{out}.rank{collectives.rank()}.pt")

    Trainer.run = keeping_state
    for out, layers in json.loads(Path(plan).read_text()).items():
        with pytest.MonkeyPatch.context() as patch:
            if "replayed" in out:
                take_gpu_path(patch.setattr)
            if "refused" in out:
                expect_refusal(layers, out)
            else:
                run(*layers, f"out={out}")


if __name__ == "__main__":
    main(*sys.argv[1:])
