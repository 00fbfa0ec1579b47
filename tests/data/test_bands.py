"""Grey images, any number of bands, DICOM and HEIC."""

import logging
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from moco.commands.main import main
from moco.config import registry
from moco.data.draws import hashed
from moco.data.images import formats
from moco.data.spec import ImageSpec
from moco.data.views import ops
from moco.errors import MocoError
from moco.runs.opening import build_source
from tests.helpers import CPU, config, image_folder, refused, run

FOLDER = "data.name=folder data.root=images"
BANDS = np.random.default_rng(0).integers(0, 4096, (13, 16, 16), dtype=np.uint16)


def source(text="", known=None):
    return build_source(config(FOLDER, text), CPU, known)


def scenes(root, bands=13):
    """Noise, each band at its own level. The classes differ only in the direction of stripes in the eleventh."""
    random, stripes = np.random.default_rng(0), np.tile([0, 0, 900, 900], (16, 4))
    Path(root).mkdir()
    for split, count in (("train", 128), ("test", 64)):
        images, labels = random.integers(0, 400, (count, 13, 16, 16)), np.arange(count) % 2
        images += 3000 * np.arange(13)[:, None, None]
        images[:, 10] += np.where(labels[:, None, None], stripes, stripes.T)
        np.savez(f"{root}/{split}.npz", images=images[:, :bands].astype(np.uint16), labels=labels)
    return f"data.name=folder data.root={root}"


def test_thirteen_bands_learn_from_the_eleventh(capsys, caplog):
    caplog.set_level(logging.INFO, "moco")
    layer = "train.steps=12 eval.metrics=knn eval.during=0 augment.jitter=0.5 augment.brightness=0.01 augment.hue=0.1"
    every, three = run(scenes("every"), layer, "out=run"), run(scenes("three", 3), layer)
    assert every["knn"] > 95 and three["knn"] < 70
    assert "Left out augment.hue" in caplog.text + capsys.readouterr().out
    assert main(["embed", "run", "every/test.npz", "out.npz"]) == 0
    assert "has 3 bands, and the encoder reads 13" in refused(capsys, "embed", "run", "three/test.npz", "other.npz")


def test_each_band_is_standardised_on_the_training_images_in_both_stores():
    resident, streamed, ids = source(layer := scenes("every")), source(f"{layer} data.stream=true"), np.arange(128)
    plain = resident.images.plain(ids)
    torch.testing.assert_close(plain.mean((0, 2, 3)), torch.zeros(13), atol=1e-3, rtol=0)
    torch.testing.assert_close(plain.std((0, 2, 3)), torch.ones(13), atol=1e-3, rtol=0)
    torch.testing.assert_close(*(one.views(ids, {0: hashed(ids)}) for one in (resident, streamed)), atol=1e-2, rtol=0)


def test_published_rgb_weights_leave_other_bands_their_own_moments(caplog):
    layer = scenes("every")
    assert (
        source(f"{layer} model.backbone=resnet18 model.pretrained=true").inputs[0].mean == source(layer).inputs[0].mean
    )
    assert "The weights are for RGB" in caplog.text


def test_contrast_keeps_the_mean_of_each_band():
    images = torch.rand(2, 5, 8, 8) * torch.linspace(0.1, 1, 5)[:, None, None]
    halved = ops.blend(images, torch.tensor([0.5, 0, 0.5]).expand(2, 3)[..., None, None])
    torch.testing.assert_close(halved, (images + images.mean((2, 3), keepdim=True)) / 2)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize(
    ("axis", "options"),
    [
        (0, {"planarconfig": "separate"}),
        (2, {"planarconfig": "contig"}),
        (0, {"imagej": True}),
        (0, {}),
        (2, {}),
    ],
)
def test_every_band_of_a_tiff_arrives(axis, options, dtype):
    tifffile.imwrite("scene.tif", np.moveaxis(BANDS.astype(dtype), 0, axis), photometric="minisblack", **options)
    np.testing.assert_array_equal(formats.read("scene.tif"), BANDS.astype(dtype))
    with formats.opened("scene.tif") as file:
        assert (file.bands, file.size, file.deep) == (13, (16, 16), True)


def test_an_array_for_each_image_is_read_on_request_and_other_bands_are_named():
    Path("images/a").mkdir(parents=True)
    for index in range(2):
        np.save(f"images/a/{index}.npy", BANDS + index)
    with pytest.raises(MocoError, match=r"data\.suffixes=npy"):
        source()
    assert source("data.suffixes=npy").inputs[0].channels == 13
    np.save("images/a/2.npy", BANDS[:3])
    with pytest.raises(MocoError, match=r"0\.npy has 13 bands, and \S+2\.npy has 3"):
        source("data.suffixes=npy")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_grey_stays_one_band_unless_three_are_wanted(suffix):
    for path in image_folder(Path("images"), suffix=suffix).rglob("*.*"):
        Image.open(path).convert("L").save(path)
    grey = source()
    assert grey.inputs[0].channels == 1 and grey.images.plain(np.arange(48)).std() == pytest.approx(1, abs=0.01)
    for wish in ("data.rgb=true", "model.backbone=resnet18 model.pretrained=true", "data.mean=0,0,0 data.std=1,1,1"):
        assert source(wish).inputs[0].channels == 3
    assert source(known=source("data.rgb=true").known).images.pixels.shape[1] == 3
    Image.new("RGB", (16, 16), "red").save(f"images/train/red/9.{suffix}")
    assert source().inputs[0].channels == 3


def write_dicom(pixels, kind="MONOCHROME2", bits=12, **tags):
    pydicom = pytest.importorskip("pydicom")
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.CTImageStorage
    scan.set_pixel_data(pixels, kind, bits)
    scan.update(tags)
    scan.save_as("scan.dcm", enforce_file_format=True)
    return "scan.dcm"


def test_dicom_is_rescaled_and_inverted():
    pixels, rescaled = BANDS[0], {"RescaleSlope": 2, "RescaleIntercept": -1024}
    np.testing.assert_array_equal(formats.read(write_dicom(pixels, **rescaled))[0], 2.0 * pixels - 1024)
    np.testing.assert_array_equal(formats.read(write_dicom(pixels, "MONOCHROME1"))[0], 4095 - pixels)
    signed = pixels.astype(np.int16) - 2048
    inverted = formats.read(write_dicom(signed, "MONOCHROME1", **rescaled))
    np.testing.assert_array_equal(inverted[0], 2.0 * (-1 - signed) - 1024)
    with pytest.raises(MocoError, match="13 frames"):
        formats.read(write_dicom(BANDS))


def test_heic_is_read_upright_and_a_missing_extra_is_named(monkeypatch):
    heif, exif = pytest.importorskip("pillow_heif"), Image.Exif()
    exif[0x0112] = 6
    heif.from_pillow(Image.new("RGB", (64, 32), (200, 40, 90))).save("photo.heic", exif=exif.tobytes(), quality=95)
    np.testing.assert_allclose(formats.read("photo.heic"), np.full((64, 32, 3), (200, 40, 90)), atol=4)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MocoError, match=r"pip install \"\.\[heic\]\""):
        formats.read("photo.heic")


@pytest.mark.parametrize("groups", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_an_enhanced_ct_has_its_rescale_in_a_functional_group(groups):
    rescale, group = (pytest.importorskip("pydicom").Dataset() for _ in range(2))
    rescale.update({"RescaleSlope": 1, "RescaleIntercept": -1024})
    group.PixelValueTransformationSequence = [rescale]
    water = write_dicom(np.full((8, 8), 1024, np.uint16), **{groups: [group]})
    assert not formats.read(water).any()
    assert formats.read(water, ImageSpec(channels=1, size=8, pixels="stored")).min() == 1024  # as in format 2


def test_dicom_files_without_an_ending_are_read_and_each_by_its_own_depth():
    Path("images").mkdir()
    Path("images/notes").write_text("no scan")
    for bits, name in ((10, "IM0001"), (12, "1.2.840.7"), (16, "scan.dcm")):
        ramp = np.linspace(0, 2**bits - 1, 64).round().astype(np.uint16).reshape(8, 8)
        Path(write_dicom(ramp, bits=bits)).rename(Path("images", name))
    found = source()
    assert found.size == 3 and found.inputs[0].range == [0, 65535]
    np.testing.assert_allclose(found.images.pixels.flatten(1), np.tile(np.linspace(0, 255, 64), (3, 1)), atol=0.2)


@pytest.mark.parametrize("syntax", ["JPEGLSLossless", "JPEGLosslessSV1"])
def test_compressed_dicom_is_read(syntax):
    pydicom = pytest.importorskip("pydicom")
    scan = pydicom.dcmread(write_dicom(BANDS[0], bits=16))
    encode = imagecodecs.jpegls_encode if syntax == "JPEGLSLossless" else imagecodecs.ljpeg_encode
    scan.PixelData = pydicom.encaps.encapsulate([bytes(encode(BANDS[0]))])
    scan.file_meta.TransferSyntaxUID = getattr(pydicom.uid, syntax)
    scan.save_as("scan.dcm")
    np.testing.assert_array_equal(formats.read("scan.dcm")[0], BANDS[0])


def test_grey_means_the_same_for_a_folder_a_data_set_and_a_public_set(monkeypatch):
    monkeypatch.setattr(registry, "_PARTS", dict(registry._PARTS))
    for path in image_folder(Path("images"), ["train"]).rglob("*.png"):
        Image.open(path).convert("L").save(path)
    items = [Image.open(path) for path in sorted(Path("images").rglob("*.png"))]
    registry.register("dataset", "grey")(lambda split: items if split == "train" else None)
    own = "data.name=grey data.root=null"
    for wish in ("", "data.rgb=true"):
        assert source(f"{own} {wish}").inputs == source(wish).inputs
    digits = source("data.name=digits data.root=null data.rgb=true")
    assert digits.inputs[0].mean == source("data.rgb=true").inputs[0].mean and digits.images.pixels.shape[1] == 3
