"""Every level and band of an image arrives, or its file is refused by name."""

import shutil
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

from moco import load_backbone
from moco.commands.main import main
from moco.data.draws import hashed
from moco.data.images import decode, formats
from moco.data.spec import ImageSpec
from moco.errors import MocoError
from moco.runs.opening import build_source
from moco.studies.evaluate import evaluate
from tests.data.earlier import known_from
from tests.helpers import CPU, config, image_folder, refused, run, words

FOLDER = "data.name=folder data.root=images"
BANDS = np.random.default_rng(0).integers(291, 695, (3, 12, 10), dtype=np.uint16)
LAST = np.moveaxis(BANDS, 0, 2).copy()
BYTES = (LAST // 4).astype(np.uint8)


def source(text="", known=None):
    return build_source(config(FOLDER, text), CPU, known)


def scans(root="images", low=291, high=694, dtype=np.uint16):
    """Dark and bright, from `low` to `high` in training. No held-out image reaches either."""
    random = np.random.default_rng(0)
    for split, margin in (("train", 0), ("test", 0.1)):
        for name, (start, end) in {"dark": (margin, 0.6), "bright": (0.4, 1 - margin)}.items():
            Path(root, split, name).mkdir(parents=True)
            for index in range(16):
                levels = random.permutation(np.linspace(start, end, 256)).reshape(16, 16)
                tifffile.imwrite(Path(root, split, name, f"{index}.tif"), (low + levels * (high - low)).astype(dtype))


def pixels_of(found, rows):
    mean, std = (torch.tensor(getattr(found.inputs[0], key))[:, None, None] for key in ("mean", "std"))
    return (found.images.plain(np.array(rows)) * std + mean).numpy()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(0, 4095, "u2"), (291, 694, "u2"), (-1000, 3000, "i2"), (-0.5, 0.25, "f4")]
)
def test_every_level_arrives_between_the_extremes_of_the_training_images(low, high, dtype, stream):
    scans("images", low, high, dtype)
    tifffile.imwrite("images/test/dark/0.tif", np.full((16, 16), 2 * high, dtype))
    found, image = source(f"data.stream={stream}"), tifffile.imread("images/train/bright/0.tif")
    assert found.inputs[0].range == [low, high]
    np.testing.assert_allclose(pixels_of(found, [0])[0, 0], (image - low) / (high - low), atol=1e-5)
    assert len(np.unique(pixels_of(found, [0])[0, 0])) == len(np.unique(image)) > 240


def test_one_hot_pixel_leaves_the_contrast_and_both_stores_make_the_same_views():
    scans()
    hot = np.full((16, 16), 400, np.uint16)
    hot[0, 0] = 4095
    tifffile.imwrite("images/train/dark/0.tif", hot)
    resident, streamed, ids = source(), source("data.stream=true"), np.arange(32)
    assert resident.images.plain(ids).std() == pytest.approx(1, abs=0.01)
    torch.testing.assert_close(*(one.views(ids, {0: hashed(ids)}) for one in (resident, streamed)), atol=1e-3, rtol=0)


def test_the_range_of_training_serves_eval_embed_and_the_export(capsys):
    scans()
    assert run(FOLDER, "out=run train.steps=2 eval.metrics=knn eval.during=0 eval.knn_k=3")["knn"] == 100
    assert evaluate(Path("run"), {"eval.metrics": "knn"})["knn"] == 100
    assert main(["export", "run", "out.safetensors"]) == 0
    assert main(["embed", "out.safetensors", "images/test/dark/3.tif", "out.npz"]) == 0
    backbone = load_backbone("out.safetensors")
    spec, image = backbone.preprocessing, tifffile.imread("images/test/dark/3.tif")
    assert spec["range"] == [291, 694]
    inputs = torch.tensor(((image - 291) / 403 - spec["mean"][0]) / spec["std"][0]).float()[None, None]
    np.testing.assert_allclose(backbone(inputs).detach(), np.load("out.npz")["features"], atol=1e-5)

    scans("other", 29100, 64000)
    assert "Set data.range" in refused(capsys, "eval", "run", "data.root=other")
    assert (
        evaluate(Path("run"), {"data.root": "other", "data.range": "29100,64000", "eval.metrics": "knn"})["knn"] == 100
    )


def test_an_encoder_of_eight_bits_is_told_the_range_of_deeper_images(capsys):
    run("out=run train.steps=1")
    tifffile.imwrite("scan.tif", BANDS, photometric="rgb", planarconfig="separate")
    assert "scan.tif has more than 8 bits" in refused(capsys, "embed", "run", "scan.tif", "out.npz")
    assert "black and then white" in refused(capsys, "embed", "run", "scan.tif", "out.npz", "data.range=9,1")
    assert main(["embed", "run", "scan.tif", "out.npz", "data.range=0,601"]) == 0
    assert "is clipped" in capsys.readouterr().err


def test_a_single_deep_file_among_others_is_found():
    image_folder(Path("images"), each=40)
    Image.fromarray(np.arange(256, dtype=np.uint16).reshape(16, 16) * 16).save("images/train/blue/0.png")
    found = source()
    assert found.inputs[0].range == [0, 4080] and found.inputs[0].mean == [0.485, 0.456, 0.406]
    np.testing.assert_allclose(pixels_of(found, [0])[0, 0].ravel() * 255, np.arange(256), atol=1e-3)
    np.testing.assert_allclose(
        pixels_of(found, [1])[0] * 255, np.moveaxis(np.asarray(Image.open("images/train/blue/1.png")), 2, 0), atol=1e-3
    )


def test_a_format_one_run_keeps_its_pixels():
    scans()
    tifffile.imwrite("images/train/bright/0.tif", np.full((5, 16, 16), 100 * 257, np.uint16))
    like = {"kind": "image", "channels": 3, "size": 16, "centre_crop": 1.0, "mean": [0.5] * 3, "std": [0.5] * 3}
    found = source("data.bad_files=skip", known_from(config(FOLDER), like))
    assert found.inputs[0].as_dict().items() >= like.items() and found.size == 32
    assert set((255 * pixels_of(found, [0, 1])).round().ravel()) == {2, 3, 100}


def with_thumbnail(path):
    with tifffile.TiffWriter(path) as file:
        file.write(LAST[::2, ::2], photometric="rgb", subfiletype=1)
        file.write(LAST, photometric="rgb")


OPAQUE = np.dstack([LAST, np.full((12, 10), 65535, np.uint16)])
WRITERS = {
    "planar": lambda path: tifffile.imwrite(path, BANDS, photometric="rgb", planarconfig="separate"),
    "interleaved": lambda path: tifffile.imwrite(path, LAST, compression="lzw", byteorder=">"),
    "tiled": lambda path: tifffile.imwrite(path, LAST, tile=(16, 16), bigtiff=True),
    "pages": lambda path: tifffile.imwrite(path, BANDS, photometric="minisblack"),
    "imagej": lambda path: tifffile.imwrite(path, BANDS, imagej=True),
    "ome": lambda path: tifffile.imwrite(path, BANDS, ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
    "thumbnail": with_thumbnail,
    "opaque": lambda path: tifffile.imwrite(path, OPAQUE),
    "png": lambda path: Path(path).write_bytes(imagecodecs.png_encode(LAST)),
    "png with alpha": lambda path: Path(path).write_bytes(imagecodecs.png_encode(OPAQUE)),
    "ppm": lambda path: Path(path).write_bytes(b"P6 10 12 65535\n" + LAST.astype(">u2").tobytes()),
    "plain ppm": lambda path: Path(path).write_text("P3 10 12 65535\n" + " ".join(map(str, LAST.ravel()))),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_three_deep_bands_arrive_as_stored(kind):
    WRITERS[kind]("image")
    np.testing.assert_array_equal(formats.read("image"), BANDS)


@pytest.mark.parametrize(
    ("pixels", "options", "bands"),
    [
        (np.dstack([LAST, LAST[..., :1]]), {}, 4),
        (np.dstack([BYTES, BYTES[..., :1]]), {}, 4),
        (np.dstack([BYTES, BYTES[..., :1]]), {"photometric": "rgb", "extrasamples": [0], "metadata": None}, 4),
        (BANDS[:2], {"photometric": "minisblack", "planarconfig": "separate"}, 2),
    ],
)
def test_a_second_or_fourth_band_is_not_taken_for_transparency(pixels, options, bands):
    Path("images").mkdir()
    tifffile.imwrite("images/odd.tif", pixels, **options)
    assert source().inputs[0].channels == bands


@pytest.mark.parametrize(
    ("pixels", "options", "cause"),
    [
        (np.tile(BANDS, (2, 1, 1)), {}, "6 pages"),
        (BANDS, {"imagej": True, "metadata": {"axes": "ZYX"}}, "3 pages"),
        (np.full((8, 8), np.nan, np.float32), {}, "NaN"),
    ],
)
def test_other_pages_and_images_without_any_value_are_refused_by_name(pixels, options, cause):
    Path("images").mkdir()
    tifffile.imwrite("images/odd.tif", pixels, **options)
    with pytest.raises(MocoError, match=rf"odd\.tif .*{cause}"):
        source()


def test_an_animation_is_refused_and_a_photo_with_a_preview_is_not():
    first, second = Image.fromarray(BYTES), Image.fromarray(255 - BYTES)
    for name in ("two.gif", "two.webp", "two.png", "two.mpo"):
        first.save(name, save_all=True, append_images=[second])
    for name in ("two.gif", "two.webp", "two.png"):
        with pytest.raises(MocoError, match="animation"):
            formats.read(name)
    assert formats.read("two.mpo").size == (10, 12)


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_ordinary_files_read_as_pillow_shows_them(mode, suffix):
    opaque = (mode, suffix) == ("P", "tif")  # a TIFF's palette has no transparency
    Image.fromarray(BYTES if opaque else np.dstack([BYTES, BYTES[..., :1]])).convert(mode).save(
        name := f"image.{suffix}"
    )
    expected = Image.alpha_composite(Image.new("RGBA", (10, 12), "white"), Image.open(name).convert("RGBA"))
    np.testing.assert_array_equal(decode.decode(name, ImageSpec(channels=3, size=8)), expected.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("image.png", "image.tif"):
        Image.fromarray(BYTES).save(name, exif=exif)
        np.testing.assert_array_equal(formats.read(name), ImageOps.exif_transpose(Image.open("image.png")))


@pytest.mark.parametrize("tag", [(0x011A, 2, 4, b"abc\0"), (0x010F, 11, 1, b"\0\0\x80?"), (0x8769, 2, 2, b"a\0\0\0")])
def test_a_malformed_exif_tag_leaves_the_photo_readable_and_upright(tag):
    entries = struct.pack("<HHI4s", 0x0112, 3, 1, b"\6\0\0\0") + struct.pack("<HHI4s", *tag)
    Image.new("RGB", (8, 4)).save("photo.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4))
    assert formats.read("photo.jpg").size == (4, 8)


@pytest.fixture
def losing(monkeypatch):
    """Two training files go once the run has begun."""
    from moco.training.loop import Trainer

    image_folder(Path("images"))
    shutil.copytree("images", "copy")
    begin = Trainer.run

    def lose(*arguments, **options):
        for name in ("red/3.png", "blue/5.png"):
            Path("images/train", name).unlink(missing_ok=True)
        return begin(*arguments, **options)

    monkeypatch.setattr(Trainer, "run", lose)
    return FOLDER, "data.stream=true out=run"


def test_a_file_that_is_lost_during_a_run_is_named_or_has_a_stand_in_of_its_class(losing, capsys):
    assert "(it is gone)" in refused(capsys, "train", *words(*losing))
    shutil.copytree("copy", "images", dirs_exist_ok=True)
    assert main(["train", *words(*losing, "data.bad_files=skip out=other")]) == 0
    assert "red/2.png stands in for it" in capsys.readouterr().err


def test_nothing_stands_in_for_a_held_out_file_or_for_a_whole_folder():
    image_folder(Path("images"))
    found = source("data.stream=true data.bad_files=skip")
    shutil.rmtree("images/train/blue")
    Path("images/test/blue/0.png").unlink()
    with pytest.raises(MocoError, match="No file near it"):
        found.images.plain(np.array([15]))
    with pytest.raises(MocoError, match=r"test/blue/0\.png"):
        found.benchmark.held_out.read(np.array([0]))


@pytest.mark.parametrize(("dtype", "mark"), [("f4", -9999), ("f4", -3.4028235e38), ("u2", 65535), ("f4", np.nan)])
def test_values_that_are_missing_count_in_no_statistic_and_get_the_mean(dtype, mark, caplog):
    scans(dtype=dtype)
    clean, image = source().inputs[0], tifffile.imread("images/train/bright/0.tif")
    image[:2, :2] = mark
    tifffile.imwrite(
        "images/train/bright/0.tif", image, extratags=[] if np.isnan(mark) else [(42113, "s", 0, f"{mark:g}")]
    )
    found = source()
    assert found.inputs[0].range == clean.range and "4 values in 1 of the 32 images" in caplog.text
    assert "GDAL_NODATA" not in caplog.text
    present = np.concatenate([tifffile.imread(path).ravel() for path in Path("images/train").glob("*/*")])
    present = (present[(present >= 291) & (present <= 694)].astype(float) - 291) / 403
    assert (*found.inputs[0].mean, *found.inputs[0].std) == pytest.approx((present.mean(), present.std()), abs=1e-6)
    assert found.images.plain(np.arange(1))[0, 0, :2, :2].abs().max() < 1e-5
