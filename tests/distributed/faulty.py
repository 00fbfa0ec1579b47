"""`moco train` with the fault that FAULT names on the rank that FAULTY names."""

import os
import sys
import time

import torch

from moco.commands.main import main
from moco.methods.moco import MoCo
from moco.runs import train
from moco.training.loop import Trainer
from tests.recording import CpuGraphs, take_gpu_path


def at_step(number, action):
    def forward(self, batch):
        if batch.plan.step + 1 == number:
            action(self)
        return original(self, batch)

    original, MoCo.forward = MoCo.forward, forward


def failing_record(self, step):
    step()  # a real recording would only note its collectives, and these are carried out
    raise RuntimeError("operation not permitted when stream is capturing")


@torch.no_grad()
def round_differently(method):
    next(method.encoder.parameters()).mul_(1 + 2**-20)


def with_checksum(run):
    def running(self, *arguments, **options):
        run(self, *arguments, **options)
        print("checksum", sum(weight.double().sum().item() for weight in self.learner.method.parameters()))

    return running


if __name__ == "__main__":
    fault = os.environ["FAULT"]
    if fault in ("recording", "memory"):
        take_gpu_path()
    if os.environ["RANK"] == os.environ["FAULTY"]:
        if fault == "stall":
            at_step(8, lambda _: time.sleep(600))
        elif fault == "drift":
            at_step(2, round_differently)
        elif fault == "recording":
            CpuGraphs.record = failing_record
        elif fault == "memory":
            CpuGraphs.memory = lambda self: (11e9, 12e9)
        elif fault == "gpu":
            train.choose_device = lambda *_: torch.device("cuda", 0)
    Trainer.run = with_checksum(Trainer.run)
    status = main(sys.argv[1:])
    print("NCCL_GRAPH_REGISTER", os.environ.get("NCCL_GRAPH_REGISTER"))
    sys.exit(status)
