"""Measure this product beside lightly, on a CPU or a GPU. See docs/measurements.md."""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from joblib import cpu_count

from moco.errors import MocoError
from moco.system.device import choose_device, device_name
from tools.benchmarks import baselines
from tools.benchmarks.accuracy import accuracy
from tools.benchmarks.budget import budget
from tools.benchmarks.cases import CASES
from tools.benchmarks.commands.table import commands
from tools.benchmarks.race import Pace
from tools.benchmarks.retriever_step import retriever

DEFAULT_CASES = {
    "cpu": [name for name in CASES if name not in ("gpu", "imagenet", "opening", "tables")],
    "cuda": ["gpu", "loss"],
}
CASES |= {
    "commands": commands,
    "accuracy": accuracy,
    "budget": budget,
    "retriever": retriever,
}  # only by name: they take minutes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of: {', '.join(CASES)}. Default: those for this device")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=5, help="for budget: seeds")
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a round; for budget: the shortest run")
    parser.add_argument(
        "--root",
        help="data.root of Fashion-MNIST, for step and refresh; JPEGs, for stream and imagenet; "
        "CIFAR-10, for accuracy; any images, for budget",
    )
    parser.add_argument("--batch", type=int, help="another batch size, for a machine with little memory")
    parser.add_argument("--settings", default="", help="further key=value words for the recipe, in one argument")
    options = parser.parse_args()
    if set(options.cases) - set(CASES) or options.rounds < 1:
        parser.error(f"choose cases from {', '.join(CASES)}, and at least one round")
    pace = Pace(choose_device(options.device), options.rounds, options.seconds)
    print(f"{device_name(pace.device)}, {cpu_count()} cores, torch {torch.__version__}.", end=" ")
    print("Beside lightly." if baselines.HAS_LIGHTLY else "lightly is not installed, so a textbook loop stands in.")
    print(f"Ratios are the median (and range) of {pace.rounds} alternating rounds.\n\n| Work | Result |\n| --- | --- |")
    extra = [
        f"{key}={value}" for key, value in (("data.root", options.root), ("train.batch_size", options.batch)) if value
    ]
    extra += options.settings.split()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases or DEFAULT_CASES[pace.device.type]:
            for work, result in CASES[name](pace, Path(scratch), extra):
                print(f"| {work} | {result} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except MocoError as error:
        sys.exit(f"bench: {error}")
