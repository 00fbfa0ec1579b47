"""The rules of the `folder` recipe."""

import logging
from pathlib import Path

import numpy as np
import pytest

from moco.commands.main import main
from moco.config import recipes
from moco.config.automatic import PLAIN, Situation, choose
from moco.config.parse import amend, from_words, settings_of
from moco.config.rules import check_launch
from moco.errors import MocoError
from moco.runs.folder import RunFolder
from tests.helpers import image_folder, refused
from tests.methods.test_resume import assert_same_run

TINY = ["data.root=images", "model.backbone=convnet16", "train.epochs=3", "train.precision=fp32"]


def folder(words=""):
    return recipes.load("folder", from_words(["data.root=.", *words.split()]))


def chosen(words="", samples=50_000, side=32, seen=300_000, **rest):
    config = folder(words)
    return amend(config, choose(config, Situation(samples, side, lambda batch: seen // batch, **rest)))


def test_the_recipe_leaves_every_rule_open_and_any_setting_overrides_one():
    assert set(folder().undecided) == set(PLAIN) and settings_of(folder())["queue.size"] == "auto"
    own = chosen("queue.size=77 train.batch_size=96 model.small_stem=false method.loss=null")
    assert (own.queue.size, own.train.batch_size, own.model.small_stem, own.method.loss) == (77, 96, False, None)
    assert own.train.optimizer == "muon" and not own.undecided


def test_longer_runs_get_harder_views_larger_batches_and_gentler_rates():
    ladder = [chosen(seen=seen, side=96) for seen in (5_000, 50_000, 500_000, 5_000_000)]
    assert [one.train.batch_size for one in ladder] == [64, 128, 256, 256]
    assert [one.augment.crop for one in ladder] == [0.6, 0.6, 0.3, 0.2]
    assert [one.train.muon_lr for one in ladder] == [0.06, 0.06, 0.06, 0.019]


def test_200_epochs_of_cifar_have_the_settings_that_sce_publishes():
    found = settings_of(chosen(seen=200 * 50_176))
    published = (
        "augment.crop=0.2 augment.blur=0.5 augment.strength=1,0 model.small_stem=true model.whiten=false "
        "method.temperature=0.1 method.key_temperature=0.05 method.softness=0.5 method.momentum=0.99 queue.size=4096 "
        "method.loss=sce train.batch_size=256 train.optimizer=sgd train.lr=0.06 train.weight_decay=5e-4 "
        "train.schedule=cosine"
    )
    expected = settings_of(folder(published))
    assert all(found[key] == expected[key] for key in from_words(published.split()))


@pytest.mark.parametrize(
    ("words", "situation", "small"),
    [
        ("", {}, True),
        ("", {"side": 64}, False),
        ("", {"seen": 50_000}, False),
        ("model.backbone=resnet10t", {}, False),
        ("model.weights=w", {"stem_of_weights": False}, False),
        ("model.weights=w", {"stem_of_weights": True, "seen": 100}, True),
    ],
)
def test_the_stem_follows_the_images_the_length_and_the_starting_weights(words, situation, small):
    assert chosen(words, **situation).model.small_stem == small


OTHERS = [
    "", "method.name=simclr", "method.name=supcon", "method.name=moco_v3", "queue.kind=bank", "method.symmetric=true",
    "negatives.strategy=mined negatives.count=2000", "negatives.max_similarity=0.9", "method.age_decay=0.9",
    "queue.sample=5000", "model.bn_group=48", "model.bn_group=null", "model.backbone=test_vit", "model.weights=w",
    "negatives.strategy=batch", "refresh.policy=transport", "continual.tasks=2 eval.metrics=prototype",
]  # fmt: skip


@pytest.mark.parametrize("words", OTHERS)
def test_the_choice_goes_with_any_other_setting_and_any_number_of_processes(words):
    random = np.random.default_rng(0)
    for _ in range(8):
        samples, side, seen = np.exp(random.uniform(np.log([400, 8, 1]), np.log([1e7, 300, 1e9]))).astype(int).tolist()
        processes = int(random.integers(1, 9))
        check_launch(folder(words), processes)
        config = chosen(words, samples, side, seen, processes=processes)
        check_launch(config, processes)
        assert config.train.batch_size <= samples


@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_run_prints_and_saves_its_choice_and_is_the_run_with_those_settings(stream, capsys):
    image_folder(Path("images"), each=24, size=(40, 40))
    given = [*TINY, f"data.stream={stream}", "data.size=16"]
    assert main(["train", "folder", *given, "out=auto"]) == 0
    words = capsys.readouterr().out.partition("Chosen for this data and length: ")[2].partition("\n")[0].split()
    assert "train.batch_size=64" in words and "queue.size=72" in words
    assert RunFolder("auto").chosen() == list(PLAIN) and not RunFolder("auto").config().undecided
    assert main(["train", "folder", *given, *words, "out=stated"]) == 0
    assert_same_run("auto", "stated")
    for again in (["folder", *given, "out=auto"], ["auto/config.yaml"]):
        assert main(["train", *again]) == 0 and "finished already" in capsys.readouterr().out
    assert recipes.load("auto/config.yaml", {"train.steps": 30_000, "out": "longer"}).undecided == tuple(PLAIN)
    assert "queue.size (72 there, auto here)" in refused(capsys, "train", "folder", *given, "out=stated")


def test_an_extension_keeps_the_choice_and_a_warm_start_the_stem():
    image_folder(Path("images"), each=24)
    assert main(["train", "folder", *TINY, "out=first"]) == 0
    assert main(["train", "folder", *TINY[:2], "train.extend=first", "train.steps=5", "out=more"]) == 0
    assert RunFolder("more").config().queue.size == 72 and RunFolder("more").summary()["steps"] == 5
    resnet = ["train", "folder", "data.root=images", "data.size=8", "train.steps=1", "train.batch_size=32"]
    assert main([*resnet, "model.small_stem=true", "train.optimizer=sgd", "out=small"]) == 0
    assert main([*resnet, "model.weights=small", "out=warm"]) == 0 and RunFolder("warm").config().model.small_stem


def test_a_sweep_says_where_the_rules_followed_what_it_varied(caplog, trials_here):
    image_folder(Path("images"), each=32)
    with caplog.at_level(logging.INFO):
        assert main(["sweep", "folder", *TINY, "data.limit=64,80", "eval.during=0", "out=sweep"]) == 0
    assert "The runs chose different values for queue.size" in Path("sweep/report.html").read_text()


def test_the_default_views_stay_clear_of_a_colour_shortcut_that_weaker_ones_leave(capsys):
    from sklearn.datasets import load_sample_images

    tiles = [
        np.asarray(photo[:416, :640]).reshape(13, 32, 20, 32, 3).swapaxes(1, 2) for photo in load_sample_images().images
    ]
    np.savez("tiles.npz", images=np.concatenate(tiles).reshape(-1, 32, 32, 3))
    for name, words in {"default": [], "weaker": ["augment.jitter=0.8"]}.items():
        main(["preview", "folder", f"{name}.png", "--no-timing", "data.root=tiles.npz", *TINY[1:], *words])
        assert ("shortcut" in capsys.readouterr().err) == bool(words)


def test_the_stem_counts_the_samples_at_the_batch_that_it_gets():
    config = folder("train.steps=400")
    assert not choose(config, Situation(300, 16, lambda batch: 400))["model.small_stem"]


def test_fewer_images_than_a_group_get_settings_that_work(capsys):
    image_folder(Path("images"), each=6)
    advice = refused(capsys, "train", "folder", *TINY).partition("Set ")[2].strip().rstrip(".").split()
    assert main(["train", "folder", *TINY, *advice]) == 0


def test_auto_is_refused_where_there_is_no_rule():
    with pytest.raises(MocoError, match=r"train.lr=auto"):
        folder("train.lr=auto")
