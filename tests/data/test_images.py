import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from moco.data.draws import hashed
from moco.data.images import decode
from moco.data.images.held import Resident, Streamed
from moco.data.order import Order
from moco.data.spec import ImageSpec
from moco.errors import MocoError
from moco.runs.opening import build_source
from tests.data.earlier import known_from
from tests.helpers import CPU, config, image_folder, refused, run, take_steps, trainer, words, write_idx

FOLDER = "data.name=folder data.root=images"


def source(text=""):
    return build_source(config(FOLDER, text), CPU)


@pytest.fixture
def images():
    return image_folder(Path("images"))


def test_an_epoch_has_each_sample_once_and_drops_the_short_batch():
    order = Order([np.arange(103)], 10, seed=0, epochs=2)
    first, second = (np.concatenate([order.ids(step) for step in range(start, start + 10)]) for start in (0, 10))
    assert order.steps == 20 and len(set(first)) == len(set(second)) == 100 and (first != second).any()
    assert set(np.concatenate([order.ids(step) for step in order.stages[0].cover])) == set(range(103))


def test_class_folders_with_a_held_out_split_give_an_accuracy(images):
    (images / "test").rename(images / "Val")
    (images / "train/red/0.png").rename(images / "train/red/0.PNG")
    for junk in ("train/.DS_Store", "train/red/._1.png", "train/red/notes.txt"):
        (images / junk).write_text("junk")
    assert source().size == 48 and source().benchmark.classes == ["blue", "green", "red"]
    assert run(FOLDER, "eval.metrics=knn eval.knn_k=3 eval.during=0")["knn"] == 100


@pytest.mark.parametrize("root", ["images/train", "images/train/red"])
def test_nested_and_flat_folders_train_without_an_accuracy(images, root, capsys):
    layers = (FOLDER, f"data.root={root} train.batch_size=16 eval.metrics=knn")
    summary = run(*layers)
    assert summary["steps"] == 6 and "knn" not in summary
    assert "method.name=supcon needs labels" in refused(capsys, "train", *words(*layers, "method.name=supcon"))


def test_validation_comes_out_of_training_and_leaves_the_test_split_unread(images):
    (images / "test/red/0.png").write_bytes(b"")
    found = source("data.held_out=validation")
    assert (found.size, found.benchmark.held_out.count) == (42, 6)


def test_labels_follow_class_names_when_a_split_lacks_a_class(images):
    shutil.rmtree(images / "test/blue")
    assert set(source().benchmark.held_out.labels) == {1, 2}
    (images / "test/red").rename(images / "test/crimson")
    with pytest.raises(MocoError, match="crimson is not a class"):
        source()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("length", [0, 100])
def test_a_bad_file_is_named_or_skipped_and_counted(images, stream, length, capsys, caplog):
    bad, layers = images / "train/red/3.png", (FOLDER, f"data.stream={stream} train.batch_size=48")
    bad.write_bytes(bad.read_bytes()[:length])
    assert "red/3.png cannot be read" in refused(capsys, "train", *words(*layers))
    assert source(f"data.stream={stream} data.bad_files=skip").size == 47
    assert "left out 1 of 96" in caplog.text


def test_every_pixel_format_becomes_three_channels_of_the_same_grey():
    grey = Image.new("L", (4, 4), 100)
    files = {
        f"{mode}.{suffix}": grey.convert(mode)
        for mode, suffix in (("L", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "tif"))
    }
    files["deep.png"] = Image.fromarray(np.full((4, 4), 100 * 257, dtype=np.uint16))
    for name, image in files.items():
        image.save(name)
        assert np.array_equal(
            decode.as_array(decode.decode(name, ImageSpec(channels=3, size=4, pixels="pillow"))),
            np.full((3, 4, 4), 100),
        ), name


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save("sideways.jpg", exif=exif)
    assert decode.decode("sideways.jpg", ImageSpec(channels=3, size=4)).size == (4, 8)


def test_streamed_and_resident_views_agree(images):
    ids, seeds = np.arange(20), {0: hashed(0, np.arange(20)), 1: hashed(1, np.arange(20))}
    streamed, resident = source("data.stream=true augment.flip=0.5"), source("augment.flip=0.5")
    assert isinstance(streamed.images, Streamed) and isinstance(resident.images, Resident)
    torch.testing.assert_close(streamed.views(ids, seeds), resident.views(ids, seeds), atol=0.05, rtol=0)


def test_large_images_stream_with_antialiased_crops():
    Path("images").mkdir()
    stripes = np.tile(np.array([0, 255], dtype=np.uint8), (400, 300))
    Image.fromarray(stripes).save("images/stripes.png")
    found = source("data.size=16 augment.jitter=0")
    assert isinstance(found.images, Streamed)
    assert found.views(np.zeros(4, dtype=int), {0: hashed(np.arange(4))})[0].std((2, 3)).max() < 0.05


def test_streamed_jpegs_replay_exactly_and_can_be_refreshed():
    image_folder(Path("images"), ["train"], size=(130, 170), suffix="jpg")
    frozen = take_steps(trainer(FOLDER, "data.size=16 method.momentum=1 data.workers=3"), 3)[2]
    refreshed = take_steps(trainer(FOLDER, "data.size=16 method.momentum=0 refresh.policy=full"), 3)[2]
    assert frozen["drift"] < 1e-9 and refreshed["drift"] < 1e-9


def test_fashion_mnist_is_read_from_gz_files():
    pixels = np.random.default_rng(0).integers(0, 256, (12, 1, 28, 28), dtype=np.uint8)
    for split in ("train", "t10k"):
        write_idx(Path(), split, pixels if split == "train" else ~pixels, pixels[:, 0, 0, 0] % 10)
    found = source("data.name=fashion-mnist data.root=.")
    assert np.array_equal(found.images.pixels[:12], pixels) and np.array_equal(found.labels, pixels[:, 0, 0, 0] % 10)
    Path("t10k-images-idx3-ubyte.gz").write_bytes(b"cut")
    with pytest.raises(MocoError, match=r"t10k-images-idx3-ubyte\.gz is missing or damaged"):
        source("data.name=fashion-mnist data.root=.")


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_comes_through_torchvision(name, monkeypatch):
    with pytest.raises(MocoError, match="holds neither"):
        source(f"data.name={name} data.root=.")
    calls = []

    class Cifar:
        base_folder, classes, targets = "batches", ["a", "b"], [0, 1]
        data = np.arange(2 * 32 * 32 * 3).reshape(2, 32, 32, 3).astype(np.uint8)

        def __init__(self, root, train=True, download=False):
            calls.append(download)
            self.data = self.data if train else ~self.data

        def __len__(self):
            return 2

    monkeypatch.setattr(f"torchvision.datasets.{name.upper()}", Cifar)
    found = source(f"data.name={name} data.root=null")
    assert calls == [True, False, False] and found.images.pixels[0, :, 0, 1].tolist() == [3, 4, 5]


def test_only_a_format_one_run_repeats_the_central_crop_of_a_long_image():
    image_folder(Path("images"), ["train"], each=1, size=(16, 64))
    found, ids = source("augment.jitter=0"), np.zeros(50, dtype=int)
    like = {key: found.inputs[0].as_dict()[key] for key in ("kind", "channels", "size", "centre_crop", "mean", "std")}
    earlier = build_source(config(FOLDER, "augment.jitter=0"), CPU, known_from(config(FOLDER), like))
    new, old = (len(one.views(ids, {0: hashed(np.arange(50))})[0].unique(dim=0)) for one in (found, earlier))
    assert new > 45 and old == 1
