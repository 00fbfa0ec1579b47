import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from moco.evaluation import classifiers, features, geometry, metrics, neighbours, ranking
from moco.evaluation.polling import never
from moco.losses.logits import unit
from tests.helpers import CPU


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(features, "_BLOCK_ELEMENTS", 500)
    monkeypatch.setattr(neighbours, "_KEPT_ELEMENTS", 1000)
    monkeypatch.setattr(neighbours, "_SIMILARITIES", 900)


@pytest.fixture
def blobs():
    labels = np.arange(400) % 4
    points = torch.randn(4, 6)[labels] + torch.randn(400, 6)
    return points[:300], labels[:300], points[300:]


def test_knn_matches_scikit_learn(blobs):
    train, labels, queries = blobs
    theirs = KNeighborsClassifier(15, weights=lambda distance: np.exp((1 - distance) / 0.1), metric="cosine")
    assert np.array_equal(
        classifiers.knn(train, labels, queries, CPU, 15, 0.1), theirs.fit(train, labels).predict(queries)
    )


def test_ties_go_to_the_lower_index():
    gallery = torch.eye(2)[torch.arange(600) % 2]
    ((_, _, found),) = neighbours.nearest(torch.eye(2), gallery, 3, CPU, excluded=np.array([[1, 3]]))
    assert found.tolist() == [[0, 2, 4], [1, 5, 7]]


def test_the_linear_probe_matches_scikit_learn_at_any_scale_of_features(blobs):
    train, labels, queries = blobs
    expected = make_pipeline(StandardScaler(), LogisticRegression()).fit(train, labels).predict(queries)
    for scale in (1e-3, 1e3):
        assert (classifiers.linear_probe(train * scale, labels, queries * scale, CPU) == expected).mean() >= 0.99


def test_the_linear_probe_is_the_same_on_features_too_many_to_keep(blobs, monkeypatch):
    kept = classifiers.linear_probe(*blobs, CPU)
    monkeypatch.setattr(classifiers, "_KEPT_ELEMENTS", 0)
    assert np.array_equal(classifiers.linear_probe(*blobs, CPU), kept)


def test_balanced_accuracy_matches_scikit_learn_where_classes_are_uneven():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 2, 5], [80, 15, 5])
    predicted = np.where(random.random(100) < 0.6, labels, 0)
    assert classifiers.accuracies("knn", predicted, labels) == pytest.approx(
        {"knn": 100 * (predicted == labels).mean(), "knn_balanced": 100 * balanced_accuracy_score(labels, predicted)}
    )
    assert list(classifiers.accuracies("knn", predicted[65:95], labels[65:95])) == ["knn"]


def test_few_labels_take_their_share_of_every_class():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 3], [1000, 230, 4]))
    one, ten = (classifiers.labelled_share(labels, percent) for percent in (1, 10))
    assert np.bincount(labels[one]).tolist() == [10, 3, 0, 1] and np.bincount(labels[ten]).tolist() == [100, 23, 0, 1]
    assert set(one) < set(ten)


def test_the_probe_with_few_labels_sees_only_those(blobs):
    train, labels, queries = blobs
    found = metrics.few_labels(train, labels, queries, lambda name, predicted: {name: predicted}, CPU, never)
    for percent in (1, 10):
        rows = classifiers.labelled_share(labels, percent)
        theirs = make_pipeline(StandardScaler(), LogisticRegression()).fit(train[rows], labels[rows])
        assert (found[f"linear_{percent}_percent"] == theirs.predict(queries)).mean() >= 0.99


def test_nearest_prototype(blobs):
    train, labels, queries = blobs
    means = unit(torch.stack([unit(train[labels == label]).mean(0) for label in range(4)]))
    assert np.array_equal(
        classifiers.nearest_prototype(train, labels + 5, queries, CPU), (queries @ means.T).argmax(1) + 5
    )


def test_class_retrieval_matches_pytorch_metric_learning(blobs):
    train, labels, _ = blobs
    labels[0] = 9  # alone in its class
    names = ("precision_at_1", "mean_average_precision_at_r")
    theirs = AccuracyCalculator(names, knn_func=CustomKNN(CosineSimilarity()), device=CPU).get_accuracy(train, labels)
    ours = ranking.class_retrieval(train, labels, CPU)
    assert [ours["recall_at_1"], ours["map_at_r"]] == pytest.approx([100 * theirs[name] for name in names], abs=1e-3)
    assert ours["skipped_queries"] == 1


def test_worked_examples():
    scores = ranking.ranking_scores([(torch.tensor([[0, 1, 1, 0, 1]]), torch.tensor([3]))], with_map=True)
    assert [scores[name] for name in ("map_at_r", "ndcg_at_10", "recall_at_1")] == pytest.approx(
        [38.8889, 71.2263, 0], abs=1e-4
    )
    rows = torch.tensor([[1.0, 0], [0, 1], [-1, 0]], dtype=torch.float64)
    assert (geometry.uniformity(rows), geometry.effective_rank(rows)) == pytest.approx((-4.396349, 1.970634), abs=1e-6)
    assert geometry.alignment(rows[:2], rows[1:]) == pytest.approx(2)
    assert geometry.clustering(rows[[0, 0, 1, 1, 2, 2]], np.array([0, 0, 1, 1, 2, 2])) == pytest.approx(
        {"nmi": 100, "ari": 100}
    )
    assert classifiers.confused_pairs(np.array([0, 1, 2, 2]), np.array([1, 0, 2, 0]), list("abc")) == [
        ("a", "b", 2),
        ("a", "c", 1),
    ]


def test_seen_items_are_excluded_from_a_ranking():
    items, relevant = torch.arange(30.0, 0, -1)[:, None], np.array([[0, 12]])
    seen = np.array([[0, item] for item in range(12)])
    recalls = [
        ranking.pair_retrieval(torch.ones(1, 1), items, relevant, e, CPU, False)["recall_at_1"]
        for e in (seen[:0], seen)
    ]
    assert recalls == [0, 100]


def test_large_tables_of_features_go_to_a_file(monkeypatch, blobs):
    monkeypatch.setattr(features, "_IN_MEMORY_BYTES", 10)
    train, labels, queries = blobs
    mapped = features.allocate(*train.shape).copy_(train)
    assert not mapped.untyped_storage().resizable()
    assert np.array_equal(classifiers.knn(mapped, labels, queries, CPU), classifiers.knn(train, labels, queries, CPU))
