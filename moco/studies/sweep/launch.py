"""Running trials as child processes, some side by side."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from joblib import cpu_count

from moco.config import plugins
from moco.config.parse import FIELDS, as_words, settings_of
from moco.errors import Stopped
from moco.runs.collapse import describe_collapse
from moco.studies.naming import SPLIT
from moco.studies.sweep.plan import Trial
from moco.system.files import write_text
from moco.system.processes import StopRequest

log = logging.getLogger("moco")
_PR_SET_PDEATHSIG = 1
_TIME_TO_SAVE = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "150"}  # seconds from SIGTERM until torchrun kills; its own is 30


def slot_environments(jobs: int, processes: int, gpus: list[str]) -> list[dict[str, str]]:
    """What sets each side-by-side trial apart: its GPUs, and its share of the cores that this job may use."""
    if jobs == 1:
        return [{}]
    threads = {"OMP_NUM_THREADS": str(max(1, cpu_count() // (jobs * processes)))}
    shares = [[gpus[(slot * processes + i) % len(gpus)] for i in range(processes) if gpus] for slot in range(jobs)]
    return [threads | ({"CUDA_VISIBLE_DEVICES": ",".join(share)} if share else {}) for share in shares]


def _command(trial: Trial, processes: int) -> list[str]:
    changed = {
        key: value
        for key, value in settings_of(trial.config).items()
        if key not in FIELDS or value != FIELDS[key].default
    }
    changed[SPLIT] = trial.config.data.held_out  # under a W&B agent, the trial would choose one itself
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--rdzv-backend=c10d"]
    launcher = [*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"] if processes > 1 else []
    return [sys.executable, *launcher, "-m", "moco", "train", *plugins.arguments(), *as_words(changed)]


def _stop_with_parent() -> None:
    """Have the trial save and stop if the sweep is killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _start(trial: Trial, processes: int, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    trial.folder.path.mkdir(parents=True, exist_ok=True)
    trial.folder.failure_file.unlink(missing_ok=True)
    # The trial must import this very package, also when it was started from tools/ without being installed.
    search = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]))
    inherited = {name: value for name, value in os.environ.items() if name != "WANDB_RUN_ID"}  # a run for each trial
    with trial.folder.log_file.open("ab") as output:
        return subprocess.Popen(
            _command(trial, processes),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_TIME_TO_SAVE | inherited | environment | {"PYTHONPATH": search},
            start_new_session=True,
            preexec_fn=_stop_with_parent,
        )


def _log_size(trial: Trial) -> int:
    return trial.folder.log_file.stat().st_size if trial.folder.log_file.exists() else 0


def _record_failure(trial: Trial, code: int, log_start: int) -> None:
    """`log_start` is where this attempt's output begins."""
    lines = trial.folder.log_file.read_bytes()[log_start:].decode(errors="replace").splitlines()
    causes = [line.removeprefix("moco: ") for line in lines if line.startswith("moco: ")]
    cause = causes[-1] if causes else f"The trial ended with status {code}."
    write_text(trial.folder.failure_file, cause + "\n")
    log.warning("%s failed: %s See %s", trial, cause, trial.folder.log_file)


def run_trials(
    trials: list[Trial], slots: list[dict[str, str]], processes: int, check: Callable[[Trial], None] = lambda _: None
) -> None:
    """`check` sees each trial that ends. If it raises, the others save and stop."""
    waiting = list(trials)
    running: dict[int, tuple[Trial, int, subprocess.Popen[bytes]]] = {}
    with StopRequest() as request:
        try:
            while (waiting or running) and not request.signal:
                for slot, environment in enumerate(slots):
                    if slot in running and (code := running[slot][2].poll()) is not None:
                        trial, log_start, _ = running.pop(slot)
                        if not trial.folder.finished:
                            _record_failure(trial, code, log_start)
                        elif collapse := describe_collapse(trial.folder.rows()):
                            log.warning("%s: %s.", trial, collapse)
                        check(trial)
                    if slot not in running and waiting:
                        trial = waiting.pop(0)
                        log.info("[%d/%d] %s", len(trials) - len(waiting), len(trials), trial)
                        running[slot] = trial, _log_size(trial), _start(trial, processes, environment)
                time.sleep(0.1)
        finally:
            for *_, process in running.values():
                process.terminate()
            for *_, process in running.values():
                process.wait()
        if request.signal:
            raise Stopped("The sweep was stopped and its trials saved. The same command continues.", request.signal)
