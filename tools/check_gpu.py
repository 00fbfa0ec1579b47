"""Run the CUDA tests, the GPU benchmarks and the cifar10 recipe in under eight minutes, and write a report of them."""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
from joblib import cpu_count  # noqa: E402

from moco.runs.folder import RunFolder  # noqa: E402
from moco.runs.summary import provenance  # noqa: E402

_GRACE = 10  # seconds for a part to save, once its time is up
_SHOWN = 60  # lines of a part's output


def part(arguments: list[str], deadline: float) -> tuple[str, str]:
    """How a Python command ended, and the end of its output."""
    began, environment = time.monotonic(), os.environ | {"WANDB_MODE": "disabled", "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)
        try:
            status = "passed" if process.wait(max(0, deadline - began - _GRACE)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            status = "cut off"
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(_GRACE)
        output.seek(0)
        return f"{status} after {time.monotonic() - began:.0f} s", "".join(output.readlines()[-_SHOWN:])


def machine() -> str:
    found = provenance() | {"system": platform.system(), "cores": cpu_count(), "cuda": torch.version.cuda}
    for package in ("triton", "lightly"):
        with suppress(metadata.PackageNotFoundError):
            found[f"{package}_version"] = metadata.version(package)
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        found[f"gpu_{index}"] = (
            f"{card.name}, {card.total_memory / 2**30:.0f} GiB, capability {card.major}.{card.minor}"
        )
    return "\n".join(f"- {name}: {value}" for name, value in found.items())


def accuracy(folder: RunFolder) -> str:
    rows = folder.rows()
    scored, timed = ([row for row in rows if name in row] for name in ("knn", "train_seconds"))
    if not (scored and timed):
        return "No step was logged."
    reached = f"kNN {scored[-1]['knn']:.1f}% at step {scored[-1]['step']:,}"
    pace = f"{timed[-1]['step']:,} steps in {timed[-1]['train_seconds']:.0f} s"
    ending = f"Captured: {folder.summary()['captured']}." if folder.finished else "Run this again to go on."
    return f"{reached}; {pace}. {ending}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="data.root of CIFAR-10, where it cannot be downloaded")
    parser.add_argument("--out", type=Path, default=Path("runs/check-gpu"), help="for report.md and the cifar10 run")
    parser.add_argument("--seconds", type=float, default=460, help="for all parts together")
    parser.add_argument("--batch", type=int, help="another batch size, for a card with little memory")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU")
    options, began = parser.parse_args(), time.monotonic()
    if not (torch.cuda.is_available() or options.cpu):
        sys.exit("check_gpu: torch sees no CUDA GPU on this machine.")
    run = RunFolder(options.out / "cifar10")
    words = [
        f"{k}={v}"
        for k, v in (("out", run.path), ("data.root", options.root), ("train.batch_size", options.batch))
        if v
    ]
    bench = [str(ROOT / "tools/bench.py"), "gpu", "loss", "--rounds=3", "--seconds=0.7"]
    tests = ["-m", "pytest", str(ROOT / "tests/test_cuda.py"), "-q", "--tb=line", f"-n{min(8, cpu_count())}"]
    # Each part may run until this share of the time has passed. The run finds the benchmark's compiled code cached.
    parts = {
        "CUDA tests": (0.25, tests),
        "Benchmarks": (0.75, [*bench, *[f"--batch={options.batch}"] * bool(options.batch)]),
        "moco train cifar10": (1.0, ["-m", "moco", "train", "cifar10", *words]),
    }
    report, failed = ["# moco on this machine", machine()], False
    options.out.mkdir(parents=True, exist_ok=True)
    for title, (share, arguments) in parts.items():
        print(f"{title} …", flush=True)
        status, output = part(arguments, began + share * options.seconds)
        failed |= status.startswith("FAILED")
        report += [f"## {title}: {status}", f"```\n{output.rstrip()}\n```"]
    text = "\n\n".join([*report, accuracy(run)]).replace(str(ROOT), ".").replace(str(Path.home()), "~")
    (options.out / "report.md").write_text(text + "\n")
    print(f"{text}\n\nWrote {options.out / 'report.md'}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
