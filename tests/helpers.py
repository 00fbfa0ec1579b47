import gzip
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from moco.commands.main import main
from moco.config import recipes
from moco.config.parse import from_words
from moco.distributed.job import Job
from moco.methods.batch import Batch
from moco.runs.build import build_trainer
from moco.runs.train import train

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
SMALL = (
    "train.steps=6 train.batch_size=32 model.bn_group=8 queue.size=80 data.limit=128 train.log_every=1 "
    "train.precision=fp32 train.device=cpu staleness.every=3 eval.metrics=[] refresh.budget=16"
)
TIMINGS = ("samples_per_second", "data_wait", "train_seconds", "refresh_seconds", "staleness_seconds")


def settings(*layers):
    """A small, quick run. Each layer is `key=value` words, and overrides those before it."""
    merged = {}
    for layer in (SMALL, *layers):
        merged |= from_words(layer.split())
    return merged


def words(*layers):
    return [f"{key}={value}" for key, value in settings(*layers).items()]


def config(*layers):
    return recipes.load(None, settings(*layers))


def run(*layers):
    return train(config(*layers))


def trainer(*layers, device=CPU):
    return build_trainer(config(*layers), device, Job())


def take_steps(built, count, start=0):
    learner = built.learner
    return [learner.read(learner.step(plan)) for plan in learner.plans(range(start, start + count))]


def batch_at(built, step):
    """The batch of a step that is not taken, with both views in the batch's order too."""
    learner = built.learner
    plan = next(learner.planner.plans(range(step, step + 1), (0, 1), learner.method.key_views))
    return Batch.assemble(plan, uploaded_inputs(learner, plan), learner.make)


def uploaded_inputs(learner, plan):
    return learner.capture.once(lambda inputs: inputs, learner.method.batch_inputs(plan))


def untimed(value):
    if isinstance(value, dict):
        skipped = (*TIMINGS, "pace", "tracking", "config")
        return {key: untimed(item) for key, item in value.items() if key not in skipped}
    return [untimed(item) for item in value] if isinstance(value, list | tuple) else value


def assert_identical(first, second, where=""):
    if isinstance(first, dict):
        assert first.keys() == second.keys(), where
        for key in first:
            assert_identical(first[key], second[key], f"{where}/{key}")
    elif isinstance(first, list | tuple):
        assert len(first) == len(second), where
        for index, pair in enumerate(zip(first, second)):
            assert_identical(*pair, f"{where}/{index}")
    else:
        assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second, where


def refused(capsys, *arguments):
    """The message of a command that must fail cleanly."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 1
    return capsys.readouterr().err


def start(*arguments, **environment):
    """Python, as a process of its own."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])} | environment,
    )


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.terminate()
    assert code is None or process.returncode == code, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def write_idx(folder, split, pixels, labels):
    """As Fashion-MNIST is published. `split` is train or t10k."""
    folder.mkdir(exist_ok=True)
    for kind, header, body in (
        ("images-idx3", (2051, len(pixels), 28, 28), pixels),
        ("labels-idx1", (2049, len(labels)), labels),
    ):
        content = np.array(header, ">i4").tobytes() + body.astype(np.uint8).tobytes()
        (folder / f"{split}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))


def image_folder(root, splits=("train", "test"), each=16, size=(16, 16), suffix="png"):
    """Classes that differ in colour."""
    random = np.random.default_rng(0)
    for split in splits:
        for channel, name in enumerate(("red", "green", "blue")):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            for index in range(each):
                pixels = random.integers(0, 100, (*size, 3), dtype=np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(root / split / name / f"{index}.{suffix}")
    return root
