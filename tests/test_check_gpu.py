"""The runner of the GPU jobs. `tools/check_gpu.py --cpu` rehearses the jobs themselves."""

import json
import re
import time
from pathlib import Path

from tools import check_gpu, gpu_jobs
from tools.gpu_jobs import Check


def test_a_check_is_cut_off_at_its_deadline_and_a_failure_keeps_its_output():
    sleeping = Check("slow", [["-c", "import time; time.sleep(60)"]])
    assert check_gpu.run_check(sleeping, time.monotonic() + check_gpu._GRACE + 1)["status"] == "cut off"
    failed = check_gpu.run_check(Check("wrong", [["-c", "pass"], ["-c", "1 / 0"]]), time.monotonic() + 60)
    assert failed["status"] == "FAILED" and "ZeroDivisionError" in failed["output"]


def test_crashes_are_counted_with_their_cause():
    commands = [["-c", "pass"], ["-c", "import os; print('launch failure', flush=True); os._exit(134)"]]
    found = check_gpu.run_check(Check("shared", commands, gpu_jobs._crashes, may_fail=True), time.monotonic() + 60)
    assert found["figures"] == "1 of 2 crashed; status 134: launch failure"


def test_the_same_command_repeats_only_what_is_not_done(monkeypatch):
    def job(machine):
        yield Check("counts", [["-c", "print('x', file=open('count', 'a')); print('7 pass')"]])
        yield Check("needs a file", [["-c", "open('needed')"]])

    monkeypatch.setattr(check_gpu, "JOBS", {"first": job, "second": job})
    assert check_gpu.main(["first", "--cpu", "--out=out"]) == 1
    Path("needed").touch()
    assert check_gpu.main(["first", "--cpu", "--out=out"]) == 0 and Path("count").read_text() == "x\n"
    report = Path("out/rehearsal/report.md").read_text()
    assert "| 7 pass |" in report and "FAILED" not in report and "## second\n\nNot run." in report


def test_the_accuracy_job_draws_a_run_over_the_published_curve():
    assert check_gpu.main(["accuracy", "--cpu", "--out=out"]) == 0
    (found,) = json.loads(Path("out/rehearsal/results.json").read_text())["accuracy"].values()
    assert re.search(r"epoch 1: [\d.]+ \(32.0\)", found["figures"])
    assert b"<svg" in Path("out/rehearsal/accuracy.svg").read_bytes()
