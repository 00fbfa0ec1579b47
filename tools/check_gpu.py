"""Run named jobs on a GPU, in order of worth, and write their figures to one report. See docs/gpu.md."""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
from joblib import cpu_count  # noqa: E402

from moco.runs.summary import provenance  # noqa: E402
from moco.system.device import unusable_gpu  # noqa: E402
from moco.system.files import write_text  # noqa: E402
from tools.gpu_jobs import JOBS, Check, Ended, Machine  # noqa: E402

_GRACE = 10  # seconds for a run to save, once its time is up
_SHOWN = 40  # lines of a failure's output
Results = dict[str, dict[str, dict[str, str]]]  # by job and check: its status, figures, and a failure's output


def run_together(commands: list[list[str]], deadline: float) -> list[Ended] | None:
    """Python's arguments for each process. None if they were cut off."""
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"WANDB_MODE": "disabled", "PYTHONPATH": search}
    with ExitStack() as files:
        logs = [files.enter_context(tempfile.TemporaryFile("w+", errors="replace")) for _ in commands]
        processes = [
            subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, env=environment, start_new_session=True
            )
            for command, log in zip(commands, logs)
        ]
        try:
            statuses = [process.wait(max(0, deadline - _GRACE - time.monotonic())) for process in processes]
        except subprocess.TimeoutExpired:
            return None
        finally:
            for number in (signal.SIGTERM, signal.SIGKILL):
                end = time.monotonic() + _GRACE
                for process in processes:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
                for process in processes:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(max(0, end - time.monotonic()))
        for log in logs:
            log.seek(0)
        return [Ended(status, log.read()) for status, log in zip(statuses, logs)]


def run_check(check: Check, deadline: float) -> dict[str, str]:
    began = time.monotonic()
    for folder in check.fresh:
        shutil.rmtree(folder, ignore_errors=True)
    ended = run_together(check.commands, deadline) if began < deadline - _GRACE else None
    if ended is None:
        return {"status": "cut off", "figures": "The same command goes on from here."}
    seconds, failed = f"{time.monotonic() - began:.0f}", [one for one in ended if one.status]
    output = "".join(failed[0].output.splitlines(keepends=True)[-_SHOWN:]) if failed else ""
    if failed and not check.may_fail:
        return {"status": "FAILED", "seconds": seconds, "output": output}
    try:
        return {"status": "done", "seconds": seconds, "figures": check.read(ended), "output": output}
    except (KeyError, ValueError) as error:  # it reads the runs of earlier checks, which have failed
        return {"status": "FAILED", "output": repr(error)}


def describe_machine(rehearsal: bool) -> str:
    found = provenance() | {"system": platform.system(), "cores": cpu_count(), "cuda": torch.version.cuda}
    for package in ("triton", "lightly", "sentence-transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[f"{package}_version"] = metadata.version(package)
    for index in range(0 if rehearsal else torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        memory = f"{card.total_memory / 2**30:.0f} GiB"
        found[f"gpu_{index}"] = f"{card.name}, {memory}, capability {card.major}.{card.minor}"
    return "\n".join(f"- {name}: {value}" for name, value in found.items())


def report(results: Results, rehearsal: bool) -> str:
    title = "# A rehearsal on a CPU, whose figures mean nothing" if rehearsal else "# moco on this machine"
    parts = [title, describe_machine(rehearsal)]
    for job in JOBS:
        checks = results.get(job, {})
        rows = [
            f"| {name} | {found['status']} | {found.get('seconds', '')} | {found.get('figures', '')} |"
            for name, found in checks.items()
        ]
        table = "\n".join(["| Check | Status | Seconds | Figures |", "| --- | --- | --- | --- |", *rows])
        parts += [f"## {job}", table if rows else "Not run."]
        parts += [f"{name}:\n\n```\n{one['output'].rstrip()}\n```" for name, one in checks.items() if one.get("output")]
    return "\n\n".join(parts).replace(str(ROOT), ".").replace(str(Path.home()), "~") + "\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of: {', '.join(JOBS)}. Default: all")
    parser.add_argument("--root", help="data.root of CIFAR-10, where it cannot be downloaded")
    parser.add_argument("--jpegs", help="a folder of photographs for imagenet_v2. Default: made-up ones")
    parser.add_argument("--model", help="the retriever's name or folder. Default: DistilBERT")
    parser.add_argument("--out", type=Path, help="for report.md and the runs. Default: runs/check-gpu")
    parser.add_argument("--seconds", type=float, default=570, help="for each job, after which it is cut off")
    parser.add_argument("--again", action="store_true", help="also repeat the checks that are done")
    parser.add_argument("--cpu", action="store_true", help="rehearse at tiny sizes, without a GPU")
    options = parser.parse_args(arguments)
    if set(options.jobs) - set(JOBS):
        parser.error(f"choose jobs from {', '.join(JOBS)}")
    if not options.cpu and (unusable_gpu() or not torch.cuda.is_available()):
        sys.exit(f"check_gpu: {unusable_gpu() or 'torch sees no CUDA GPU. --cpu rehearses without one.'}")
    out = (options.out or Path("runs/check-gpu")).absolute() / ("rehearsal" if options.cpu else "")
    out.mkdir(parents=True, exist_ok=True)
    if options.cpu:  # processes that run side by side would fight over the cores
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    saved = out / "results.json"
    results: Results = json.loads(saved.read_text()) if saved.exists() else {}
    machine, unfinished = Machine(out, options.root, options.jpegs, options.model, options.cpu), False
    for job in options.jobs or JOBS:
        deadline, found = time.monotonic() + options.seconds, results.setdefault(job, {})
        for check in JOBS[job](machine):
            if options.again or found.get(check.name, {}).get("status") != "done":
                print(f"{job}: {check.name} …", flush=True)
                found[check.name] = run_check(check, deadline)
                write_text(saved, json.dumps(results, indent=1))
                write_text(out / "report.md", report(results, options.cpu))
            unfinished |= found[check.name]["status"] != "done"
    print(f"\n{report(results, options.cpu)}\nWrote {out / 'report.md'}")
    return int(unfinished)


if __name__ == "__main__":
    sys.exit(main())
