"""A signal is heard while scores are computed, and not only while features are encoded."""

import os
import signal

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from moco.errors import Stopped
from moco.evaluation import classifiers, geometry, ranking
from moco.runs.folder import RunFolder
from tests.distributed.launch import bare_ranks
from tests.helpers import CPU, finish, run, untimed, words

FEATURES, LABELS = torch.randn(60, 8, generator=torch.Generator().manual_seed(0)), np.arange(60) % 6
PAIRS = np.stack([np.arange(60), LABELS], 1)
SCORERS = {
    "knn": lambda poll: classifiers.knn(FEATURES, LABELS, FEATURES, CPU, poll=poll),
    "linear": lambda poll: classifiers.linear_probe(FEATURES, LABELS, FEATURES, CPU, poll),
    "prototype": lambda poll: classifiers.nearest_prototype(FEATURES, LABELS, FEATURES, CPU, poll),
    "retrieval": lambda poll: ranking.class_retrieval(FEATURES, LABELS, CPU, poll),
    "pairs": lambda poll: ranking.pair_retrieval(FEATURES, FEATURES, PAIRS, PAIRS[:0], CPU, poll=poll),
    "clustering": lambda poll: geometry.clustering(FEATURES, LABELS, poll),
}
# Rank 0 never finishes its probe, and only the other rank gets the signal.
ENDLESS_PROBE = """
import os, pathlib, signal, sys, threading, time
from moco.commands.main import main
from moco.evaluation import classifiers
def probe(*arguments):
    pathlib.Path("scoring").touch()
    while True:
        arguments[-1]()
def stop():
    while not os.path.exists("scoring"):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGTERM)
classifiers.linear_probe = probe
if os.environ["RANK"] == "1":
    threading.Thread(target=stop, daemon=True).start()
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("name", SCORERS)
def test_each_long_loop_polls_again_and_again(monkeypatch, name):
    monkeypatch.setattr("moco.evaluation.neighbours._SIMILARITIES", 60)
    polls = []
    SCORERS[name](lambda: polls.append(None))
    assert len(polls) >= (3 if name == "clustering" else 6)


def test_clustering_start_by_start_is_scikit_learns():
    found = KMeans(6, n_init=3, random_state=0).fit_predict(torch.nn.functional.normalize(FEATURES).numpy())
    assert geometry.clustering(FEATURES, LABELS)["ari"] == pytest.approx(100 * adjusted_rand_score(LABELS, found))


def test_a_run_stopped_inside_its_last_probe_continues_to_the_same_rows(monkeypatch):
    settings, probe, calls = "eval.metrics=[knn,linear] eval.during=0 train.steps=2", classifiers.linear_probe, []

    def signalled(*arguments):
        calls.append(None)
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return probe(*arguments)

    monkeypatch.setattr(classifiers, "linear_probe", signalled)
    with pytest.raises(Stopped, match="saved at step 2"):
        run(settings, "out=cut")
    run(settings, "out=cut")
    run(settings, "out=whole")
    assert untimed(RunFolder("cut").rows()) == untimed(RunFolder("whole").rows())


def test_a_signal_to_a_waiting_rank_stops_the_one_that_scores():
    ranks = bare_ranks(2, "-c", ENDLESS_PROBE, "train", *words("eval.metrics=linear out=run"))
    assert all(["Stopped and saved at step 0" in finish(rank, 128 + signal.SIGTERM) for rank in ranks])
