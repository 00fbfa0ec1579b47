import signal

import pytest

from moco.errors import Stopped
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.training.step import Learner
from tests.helpers import assert_identical, run, untimed
from tests.methods.cases import CASES


def assert_same_run(first, second):
    first, second = RunFolder(first), RunFolder(second)
    assert untimed(first.rows()) == untimed(second.rows())
    assert_identical(*(untimed(checkpoint.load(folder.checkpoint)) for folder in (first, second)))


def assert_resumes_exactly(monkeypatch, *layers):
    run(*layers, "out=whole")
    step = Learner.step

    def interrupted(self, plan):
        if plan.step == 2:
            signal.raise_signal(signal.SIGTERM)
        return step(self, plan)

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="saved at step 3"):
        patch.setattr(Learner, "step", interrupted)
        run(*layers, "out=cut")
    run(*layers, "out=cut")
    assert_same_run("whole", "cut")


@pytest.mark.parametrize(
    "case", [*CASES.values(), "train.precision=fp16", "train.precision=bf16"], ids=[*CASES, "fp16", "bf16"]
)
def test_a_resumed_run_is_the_whole_run_bit_for_bit(case, monkeypatch):
    assert_resumes_exactly(monkeypatch, case)
