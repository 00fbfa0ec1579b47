"""Previews, searches and a run's neighbours."""

import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.neighbors import NearestNeighbors

import moco
from moco.commands.main import main
from moco.data.spec import SeriesSpec
from moco.runs.sheets.tiles import Shown, Tiler
from moco.runs.sheets.views import views_sheet
from moco.studies.preview import duration
from tests.fixtures import recipe_words, write_csv
from tests.helpers import batch_at, config, image_folder, refused, run, trainer, words

FOLDER = "data.name=folder data.root=images"


def pixels(tile):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(tile.picture))))


def found(*arguments, out="out.csv"):
    assert main(["search", "run", *map(str, arguments[:2]), out, *arguments[2:]]) == 0
    return list(csv.DictReader(Path(out).read_text().splitlines()))


def neighbours():
    assert main(["report", "run"]) == 0
    return json.loads(Path("run/neighbours.json").read_text())["rows"]


@pytest.mark.parametrize("stream", ["true", "false"])
def test_the_preview_shows_the_files_and_the_views_of_the_first_step(stream):
    image_folder(Path("images"))
    settings = f"{FOLDER} data.stream={stream} augment.grey=0.5"
    built = trainer(settings)
    sheet, batch = views_sheet(config(settings), built.learner), batch_at(built, 0)
    spec = built.learner.planner.source.inputs[0]
    assert sheet.columns == ["as evaluated", "view 1", "view 2"] and len(sheet.rows) == 12
    for place, (sample, *views) in enumerate(sheet.rows):
        assert np.array_equal(pixels(sample), Image.open(Path("images", sample.note)))
        for view, tile in enumerate(views):
            restored = (pixels(tile) / 255 - spec.mean) / spec.std
            assert np.abs(restored - batch.views[view][place].permute(1, 2, 0).numpy()).max() < 0.01


def test_a_preview_says_what_was_read_and_leaves_only_its_picture(capsys):
    image_folder(Path("images"), size=(20, 30))
    Path("images/train/red/0.png").write_text("cut off")
    asked = ["preview", "digits", "p.png", *words(FOLDER, "data.bad_files=skip data.limit=null")]
    assert main(asked) == 0
    output = capsys.readouterr().out
    for fact in ("96 files: 47 for training, 48 in the test split, 1 unreadable", "green 16, red 15", "30 × 20"):
        assert fact in output
    assert re.search(r"Time +about .* an epoch", output) and "1 an epoch and 6 in all" in output
    assert {path.name for path in Path().iterdir()} - {"cache"} == {"images", "p.png"}
    assert "exists already" in refused(capsys, *asked) and "end in .png" in refused(
        capsys, "preview", "digits", "seed=1"
    )


def test_durations_have_two_digits():
    assert list(map(duration, (0.123, 119, 754, 40_000))) == ["0.12 s", "120 s", "13 min", "11 h"]


def test_texts_and_ids_are_shown_as_the_rows_that_they_came_from(data):
    for recipe, file, form in (
        ("sbert", "pairs/sts-train.csv", "{},{},"),
        ("movielens", "ratings/ratings.csv", "\n{},{},"),
    ):
        settings = recipe_words(recipe, data)
        for first, second, *_ in views_sheet(config(settings), trainer(settings).learner).rows:
            assert (
                form.format(first.text.removeprefix("user "), second.text.removeprefix("item "))
                in (data / file).read_text()
            )


def test_a_series_is_drawn_upright_on_the_scale_of_its_row():
    ramp = torch.linspace(0, 1, 32)[None]
    tiles = Tiler(config(), [SeriesSpec(channels=1, window=8)]).row([Shown(ramp, 0), Shown(ramp / 2, 1)])
    (start, end), (_, half) = (pixels(tile).argmin(0)[[1, -2]] for tile in tiles)
    assert start > 75 and end < 8 and half == pytest.approx((start + end) / 2, abs=2)


@pytest.mark.parametrize("recipe", ["clip", "eeg", "fewrel_cpl", "simcse", "movielens"])
def test_every_kind_of_data_is_previewed_and_has_neighbours(recipe, data):
    settings = recipe_words(recipe, data).partition(" ")[2]
    assert main(["preview", recipe, "p.png", "--no-timing", *words(settings)]) == 0
    assert np.asarray(Image.open("p.png")).std() > 5
    run(f"recipe={recipe}", settings, "train.steps=1 out=run")
    for query, *matches in neighbours():
        scores = [float(re.search(r"-?\d\.\d\d", match["note"])[0]) for match in matches]
        assert len(scores) == 5 and scores == sorted(scores, reverse=True) and query["picture"] + query["text"]


def test_a_search_agrees_with_scikit_learn_and_keeps_names_as_text(capsys):
    image_folder(Path("images"))
    run(FOLDER, "train.steps=1 out=run")
    shutil.copy("images/train/red/3.png", "images/test/=<b>.png")
    rows = found("images/train", "images/test", "--top=3")
    for split in ("train", "test"):
        assert main(["embed", "run", f"images/{split}", f"{split}.npz"]) == 0
    gallery, queries = np.load("train.npz"), np.load("test.npz")
    search = NearestNeighbors(n_neighbors=3, metric="cosine").fit(gallery["features"].astype(float))
    distances, _ = search.kneighbors(queries["features"].astype(float))
    assert [float(row["similarity"]) for row in rows] == pytest.approx(1 - distances.ravel(), abs=2e-6)
    assert [rows[0][name] for name in ("query", "rank", "match")] == ["'=<b>.png", "1", "red/3.png"]
    assert [row for row in rows if row["is_query"] == "True"] == rows[:1]
    page = Path("out.html").read_text()
    assert "<b>" not in page and "=&lt;b&gt;.png" in page and page.count("<img") == 49 * 4
    assert page.count("(the query itself)") == 1

    rows = found("images/train", "images/train", "--top=100", out="self.csv")
    assert len(rows) == 48 * 47 and not any(row["query"] == row["match"] for row in rows)
    Path("mine.html").write_text("mine")
    assert "mine.html exists already" in refused(capsys, "search", "run", "images", "images", "mine.csv")
    assert "nowhere does not exist" in refused(capsys, "search", "run", "images", "nowhere", "new.csv")


def test_of_pairs_the_first_texts_ask_and_each_second_text_is_found_once(data):
    run(recipe_words("sbert", data), "train.steps=1 out=run")
    write_csv(Path("q.csv"), [("text", "second"), ("red cat", "big dog"), ("big dog", "red cat"), ("bird", "big dog")])
    rows = [(row["query"], row["match"], row["is_query"]) for row in found("q.csv", "q.csv")]
    assert len(rows) == 6 and rows[:2] == [("red cat", "red cat", "True"), ("red cat", "big dog", "False")]


def test_captions_find_images_through_the_heads(data, capsys):
    run(recipe_words("clip", data), "train.steps=1 out=run eval.metrics=[] eval.layer=backbone")
    Path("q.txt").write_text("red cat\nblue dog\n")
    assert len(found(data / "captions/test", "q.txt")) == 20 and "head&#39;s features" in Path("out.html").read_text()
    assert "two towers" in refused(capsys, "search", "run", data / "captions", "q.txt", "b.csv", "eval.layer=backbone")


def test_neighbours_without_labels_leave_the_query_out_and_outlast_the_data(capsys):
    image_folder(Path("images"), splits=["unsorted"])
    run(FOLDER, "train.steps=1 out=run")
    assert main(["report", "run", "--no-neighbours"]) == 0 and "image/png" not in Path("run/report.html").read_text()
    for query, *matches in neighbours():
        colours = {
            np.asarray(Image.open(io.BytesIO(base64.b64decode(t["picture"])))).sum((0, 1)).argmax()
            for t in (query, *matches)
        }
        assert len(colours) == 1 and query["picture"] not in [match["picture"] for match in matches]
    Path("images/unsorted/red/0.png").unlink()
    assert len(neighbours()) == 12 and Path("run/report.html").read_text().count("image/png") == 72
    Path("run/neighbours.json").unlink()
    assert main(["report", "run"]) == 0 and "The data has changed" in Path("run/report.html").read_text()


def test_queries_and_passages_get_their_own_prefixes(data):
    write_csv(Path("pairs/train.csv"), [("text", "second"), *((f"cat {n}", f"dog {n}") for n in range(32))])
    settings = {"data.root": "pairs", "model.backbone": data / "bert", "train.steps": 1, "train.batch_size": 32}
    settings["model.bn_group"] = 32
    moco.train("retrieval", settings | {"data.query_prefix": "red ", "data.passage_prefix": "big ", "out": "run"})
    Path("gallery.txt").write_text("cat\ndog\n")
    Path("q.txt").write_text("cat\n")
    for word in ("red", "big"):
        assert main(["embed", "run", "q.txt", f"{word}.npz", f"data.query_prefix={word} "]) == 0
    query, passage = (torch.from_numpy(np.load(f"{word}.npz")["features"][0]) for word in ("red", "big"))
    (own,) = (float(row["similarity"]) for row in found("gallery.txt", "q.txt") if row["match"] == "cat")
    assert own == pytest.approx(float(torch.cosine_similarity(query, passage, 0)), abs=2e-6) and own < 0.9999
