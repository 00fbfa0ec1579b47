"""The same images are the same data in every container, under the rules of a folder."""

import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from moco.commands.main import main
from moco.data.draws import hashed
from moco.data.readers import packed as containers
from moco.errors import MocoError
from moco.runs import checkpoint
from moco.runs.folder import RunFolder
from moco.runs.opening import build_source
from moco.studies.evaluate import evaluate
from tests.distributed.launch import torchrun
from tests.helpers import CPU, assert_identical, config, finish, image_folder, refused, run, untimed, words

CLASSES = ["blue", "green", "red"]


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def as_shards(root, split, files, labels):
    for shard, start in enumerate(range(0, len(files), 10)):
        rows = range(start, min(start + 10, len(files)))
        members = [(f"{row}.png", files[row].read_bytes()) for row in rows]
        write_tar(root / f"{split}-{shard:03}.tar", members + [(f"{row}.cls", b"%d\n" % labels[row]) for row in rows])


def as_parquet(root, split, files, labels):
    """As the Hugging Face hub keeps it."""
    table = pa.table({"image": [{"bytes": file.read_bytes(), "path": None} for file in files], "label": labels})
    about = {"info": {"features": {"label": {"names": CLASSES, "_type": "ClassLabel"}}}}
    table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
    (root / "data").mkdir(exist_ok=True)
    pq.write_table(table, root / f"data/{split}-00000-of-00001.parquet", row_group_size=7)


def pixels(files):
    return np.stack([Image.open(file) for file in files])


def as_npz(root, split, files, labels):
    np.savez_compressed(root / f"{split}.npz", images=pixels(files), labels=labels)


def as_npy(root, split, files, labels):
    np.save(root / f"{split}_images.npy", pixels(files).transpose(0, 3, 1, 2))
    np.save(root / f"{split}_labels.npy", labels)


def as_table(root, split, files, labels):
    rows = [f"../{file},{CLASSES[label]}\n" for file, label in zip(files, labels)]
    (root / f"{split}.csv").write_text("image,label\n" + "".join(rows))


def as_parquet_of_paths(root, split, files, labels):
    pq.write_table(pa.table({"image": [f"../{file}" for file in files], "label": labels}), root / f"{split}.parquet")


WRITERS = [as_shards, as_parquet, as_npz, as_npy, as_table, as_parquet_of_paths]
every_container = pytest.mark.parametrize("write", WRITERS, ids=lambda write: write.__name__)


def pack(write, root="packed"):
    Path(root).mkdir(exist_ok=True)
    for split in sorted(Path("images").iterdir()):
        files = sorted(split.glob("*/*"))
        write(Path(root), split.name, files, [CLASSES.index(file.parent.name) for file in files])
    return f"data.name=folder data.root={root}"


def source(root="packed", text=""):
    return build_source(config(f"data.name=folder data.root={root}", text), CPU)


@pytest.fixture(autouse=True)
def images(isolated):
    return image_folder(Path("images"), each=8)


def test_every_container_gives_the_views_features_and_scores_of_the_folder():
    run("data.name=folder data.root=images out=run train.steps=1 train.batch_size=16")
    assert main(["embed", "run", "images", "folder.npz"]) == 0
    ids, scores = np.arange(24), evaluate(Path("run"), {"eval.metrics": "knn"})
    for write in WRITERS:
        pack(write, root := write.__name__)
        assert main(["embed", "run", root, f"{root}.npz"]) == 0
        found = np.load(f"{root}.npz")
        np.testing.assert_array_equal(found["features"], np.load("folder.npz")["features"])
        assert len(set(found["names"])) == 48
        assert evaluate(Path("run"), {"eval.metrics": "knn", "data.root": root}) == scores
        for stream in ("data.stream=true", "data.stream=false"):
            folder, packed = source("images", stream), source(root, stream)
            assert torch.equal(*(one.views(ids, {0: hashed(ids)})[0] for one in (folder, packed)))
            assert np.array_equal(folder.labels, packed.labels)
    assert source("as_parquet").benchmark.classes == CLASSES
    assert np.load("as_shards.npz")["names"][11] == "test-001.tar:11.png"


@pytest.mark.parametrize("write", [as_shards, as_parquet, as_npz, as_table])
def test_a_run_resumes_exactly_without_its_cache(write, monkeypatch):
    layers = pack(write), "data.stream=true train.steps=4 train.batch_size=16 train.checkpoint_every=2"
    run(*layers, "out=whole")
    append = RunFolder.append

    def until_three(folder, row):
        if row["step"] == 3:
            raise KeyboardInterrupt
        append(folder, row)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "append", until_three)
        run(*layers, "out=cut")
    assert checkpoint.load(RunFolder("cut").checkpoint)["step"] < 4
    shutil.rmtree("cache", ignore_errors=True)
    run(*layers, "out=cut")
    assert_identical(*(untimed(checkpoint.load(RunFolder(out).checkpoint)["method"]) for out in ("whole", "cut")))


@every_container
def test_held_out_content_is_not_trained_on_and_copies_are_one_sample(write, caplog):
    shutil.copy("images/test/red/0.png", "images/train/blue/0.png")
    shutil.copy("images/train/blue/1.png", "images/train/blue/2.png")
    pack(write)
    found = source()
    assert found.size == 23 and "Left out 1 of 24 training samples" in caplog.text
    assert found.content[0] == found.content[1] and len(np.unique(found.content)) == 22


@pytest.mark.parametrize(
    ("write", "place"),
    [(as_shards, "train-000.tar sample 3"), (as_npy, "train_images.npy sample 3"), (as_table, "train.csv line 5")],
)
def test_changed_data_is_named_and_a_fresh_copy_is_no_change(write, place, capsys):
    command = "train", *words(pack(write), "train.steps=1 train.batch_size=16 out=run")
    assert main(list(command)) == 0
    pack(write)
    assert main(list(command)) == 0
    Image.new("RGB", (16, 16)).save("images/train/blue/3.png")
    pack(write)
    assert f"1 altered ({place})" in refused(capsys, *command)


def test_files_that_were_trained_on_are_known_inside_a_shard(capsys):
    image_folder(Path("images"), each=8, size=(64, 64))  # larger than a glance
    run("data.name=folder data.root=images out=run train.steps=1 train.batch_size=16 data.size=16")
    shutil.move("images/train/red/0.png", "images/test/red/0.png")
    pack(as_shards)
    assert "was trained on 1 of the 24" in refused(capsys, "eval", "run", "data.root=packed")


@pytest.mark.parametrize(("write", "name"), [(as_shards, "_index_shard"), (as_parquet, "_unpack")])
def test_a_file_is_indexed_once_and_outside_the_data(write, name, monkeypatch):
    pack(write)
    before, first = sorted(Path("packed").rglob("*")), source()
    next(Path("cache").rglob("*.arrow")).write_bytes(b"damaged")
    source()
    monkeypatch.delattr(containers, name)
    assert source().fingerprint == first.fingerprint and sorted(Path("packed").rglob("*")) == before


def test_a_shard_that_changes_under_a_run_is_named():
    pack(as_shards)
    found = source(text="data.stream=true")
    write_tar("packed/train-000.tar", [])
    with pytest.raises(MocoError, match=r"train-000\.tar has changed"):
        found.images.plain(np.arange(1))


@pytest.mark.parametrize(
    ("write", "name", "keep"),
    [
        *((as_shards, "train-000.tar", keep) for keep in (0, 700, 1536, 1600)),
        (as_parquet, "data/train-00000-of-00001.parquet", 2000),
        (as_npz, "train.npz", 2000),
        (as_npy, "train_images.npy", 2000),
    ],
)
def test_a_cut_file_is_named(write, name, keep):
    pack(write)
    path = Path("packed", name)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(MocoError, match=f"{name} is cut short"):
        source()


@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz"])
def test_a_compressed_tar_is_named(name):
    pack(as_shards)
    Path(name).write_bytes(gzip.compress(Path("packed/train-000.tar").read_bytes()))
    with pytest.raises(MocoError, match="is compressed"):
        source(name)


def test_columns_are_named_and_an_unlabelled_test_split_stays_out_of_training(caplog):
    files = [file.read_bytes() for file in sorted(Path("images").glob("train/*/*"))]
    cells = {"jpg": [*files, files[0]], "kind": [0, 1] * 12 + [-1], "fold": ["train"] * 20 + ["val"] * 4 + ["test"]}
    pq.write_table(pa.table(cells | {"id": range(25)}), "all.parquet")
    with pytest.raises(MocoError, match=r"no column image, only jpg, kind, fold, id\. Set columns\.image"):
        source("all.parquet")
    with pytest.raises(MocoError, match="no labels named sort"):
        source("all.parquet", "columns.image=jpg columns.label=sort")
    with pytest.raises(MocoError, match="the split must be train, val or test"):
        source("all.parquet", "columns.image=jpg columns.split=id")
    found = source("all.parquet", "columns.image=jpg columns.label=kind columns.split=fold")
    assert (found.size, found.benchmark.held_out.count, found.splits.split) == (19, 4, "validation")
    assert "25 cells of the column id" in caplog.text


def test_what_a_folder_of_shards_leaves_out_is_said(caplog):
    pack(as_shards)
    image = Path("images/train/red/0.png").read_bytes()
    write_tar("packed/extra.tar", [("a.png", image), ("a.json", b"{}")])
    Path("packed/sizes.csv").write_text("n\n1\n")
    assert source().size == 24
    assert all(name in caplog.text for name in ("no split", "extra.tar", "1 *.json files", "sizes.csv"))
    write_tar("packed/train-9.tar", [("a.png", image)])
    assert (source().size, source().benchmark.train.count) == (25, 24)
    write_tar("two.tar", [("a.png", image), ("a.mask.png", image)])
    with pytest.raises(MocoError, match="two images of one sample"):
        source("two.tar")
    assert source("two.tar", "columns.image=png").size == 1


def test_a_packed_tree_keeps_its_held_out_folder_out_of_training():
    with tarfile.open("tree.tar", "w") as archive:
        archive.add("images")
    assert source("tree.tar").size == 24


@pytest.mark.parametrize("write", [as_shards, as_parquet, as_table])
def test_a_bad_image_is_named_or_skipped(write):
    Path("images/train/blue/3.png").write_bytes(b"no image")
    pack(write)
    with pytest.raises(MocoError, match=r"3(\.png)? cannot be read"):
        source()
    assert source(text="data.bad_files=skip").size == 23


def test_a_run_that_a_bad_sample_stopped_goes_on_with_a_stand_in(capsys):
    bad = Path("images/train/blue/3.png")
    bad.write_bytes(bad.read_bytes()[:100])
    layers = pack(as_shards), "data.stream=true train.batch_size=8 train.checkpoint_every=1 out=run"
    assert "train-000.tar:3.png cannot be read" in refused(capsys, "train", *words(*layers))
    assert main(["train", *words(*layers, "data.bad_files=skip")]) == 0
    assert RunFolder("run").summary()["steps"] == 6


def test_arrays_hold_no_pickles_and_no_doubtful_shapes():
    np.save("objects.npy", np.array([{}, {}]))
    np.savez("objects.npz", images=np.zeros((2, 8, 8)), labels=np.array([{}, {}]))
    np.save("one.npy", np.zeros((8, 8, 13)))
    np.save("odd.npy", np.arange(2 * 9 * 10 * 11).reshape(2, 9, 10, 11))
    causes = {"objects.npy": "Python objects", "objects.npz": "Python objects", "one.npy": "one image"}
    for name, cause in (causes | {"odd.npy": "data.band_axis"}).items():
        with pytest.raises(MocoError, match=cause):
            source(name)
    assert source("odd.npy", "data.band_axis=last").inputs[0].channels == 11


def test_one_npz_may_hold_every_split():
    grey, labels = np.random.default_rng(0).integers(0, 256, (10, 8, 8), np.uint8), np.arange(10)[:, None] % 2
    np.savez("all.npz", train_images=grey[:6], train_labels=labels[:6], val_images=grey[6:], val_labels=labels[6:])
    found = source("all.npz")
    assert found.size == 6 and np.array_equal(found.images.pixels[:, 0], grey)


def test_an_image_folder_stays_one_unless_a_table_names_its_images():
    np.save("images/features.npy", np.zeros((2, 8, 8)))
    Path("images/train.csv").write_text("image,label\ntrain/red/0.png,a\n")
    assert source("images").size == 24
    Path("images/train/red/notes.csv").write_text("a,b\n1,2\n")
    Path("images/train/red/metadata.jsonl").write_text('{"file_name": "0.png", "text": "an image"}')
    assert source("images/train/red").size == 8
    Path("images/train/red/list.csv").write_text("image,label\n0.png,1,2\n")
    with pytest.raises(MocoError, match="line 2: more cells"):
        source("images/train/red")
    Path("images/train/red/list.csv").write_text("image\n0.png\n1.png\n")
    with pytest.raises(MocoError, match=r"list\.csv in \S+ leaves out 6 of its 8 images.*data\.suffixes=png"):
        source("images/train/red")
    assert source("images/train/red/list.csv").size == 2 and source("images/train/red", "data.suffixes=png").size == 8
    Path("images/train/red/1.png").unlink()
    with pytest.raises(MocoError, match=r"list\.csv, line 3: the image \S+ does not exist"):
        source("images/train/red/list.csv")


def test_two_processes_share_the_caches_of_a_container_and_train_as_one_does_on_the_folder():
    views = "data.stream=true data.size=8 train.batch_size=16 train.steps=3 augment.hue=0.1 augment.blur=0.5"
    pair = words(pack(as_parquet), views, "data.cache=disk out=pair")
    finish(torchrun(2, "-m", "moco", "train", *pair))
    assert [len(list(Path("cache/moco").rglob(name))) for name in ("*.data", "*.pixels", "*.partial")] == [2, 1, 0]
    run("data.name=folder data.root=images data.cache=none out=alone", views)
    losses = [[row["loss"] for row in RunFolder(name).rows() if "loss" in row] for name in ("pair", "alone")]
    assert len(losses[0]) == 3
    np.testing.assert_allclose(*losses, rtol=1e-3)
