from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image

import moco.system.device
from moco.config.schema import Augment
from moco.data.draws import hashed
from moco.data.spec import ImageSpec
from moco.data.views import bytewise
from moco.data.views.augment import Augmenter
from moco.runs.opening import build_source
from tests.helpers import CPU, config

PHOTO = load_sample_image("china.jpg")
NONE = {"brightness": 0, "contrast": 0}
V2 = {"jitter": 0.8, "saturation": 0.4, "hue": 0.1, "grey": 0.2, "blur": 0.5}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("settings", "levels"),
    [
        (NONE, 1e-3),
        (NONE | {"turn": 1, "flip_vertical": 0.5, "solarise": 0.5}, 1e-3),
        (NONE | {"brightness": 0.9}, 0.51),
        (NONE | {"contrast": 0.9}, 0.51),
        (NONE | {"saturation": 0.9}, 0.8),
        (NONE | {"grey": 0.5}, 0.8),
        (NONE | {"hue": 0.5}, 0.51),
        (NONE | {"blur": 0.5}, 1),
        (NONE | {"degrees": 30, "translate": 0.2, "zoom": 0.3, "shear": 20}, 8),  # OpenCV places to 1/32 of a pixel
        (V2, 4),  # six roundings, which later blends enlarge
    ],
)
def test_bytes_give_what_the_plain_formulas_do_but_for_rounding(settings, levels, channels):
    mean, std = [0.4, 0.5, 0.6][:channels], [0.2, 0.3, 0.25][:channels]
    augmenter = Augmenter(Augment(**settings), ImageSpec(size=120, channels=channels, mean=mean, std=std), CPU)
    crops = torch.from_numpy(np.stack([PHOTO[9 * n :, 15 * n :][:120, :120, :channels] for n in range(32)]))
    crops[0] = torch.randint(256, crops[0].shape)
    table, before = torch.from_numpy(augmenter.draw(hashed(np.arange(32)), 1)), crops.clone()
    quick, plain = bytewise.apply(augmenter, crops, table, 1), augmenter.apply(crops.permute(0, 3, 1, 2), table, 1)
    errors = (quick - plain) * 255 * torch.tensor(std)[:, None, None]
    assert errors.abs().max() <= levels and errors.mean().abs() < 0.1
    assert quick.is_contiguous(memory_format=torch.channels_last) and torch.equal(crops, before)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("colours", ["L", "RGB"])
@pytest.mark.parametrize("box", [(3, 50, 400, 333, 0), (100, 7, 20, 90, 1), (0, 0, 1, 1, 1), (5, 5, 64, 64, 0)])
def test_a_crop_is_pillows(mode, colours, box):
    (top, left, height, width, flip), image = box, Image.fromarray(PHOTO).convert(colours)
    wanted = image.crop((left, top, left + width, top + height)).resize((64, 64), Image.Resampling[mode.upper()])
    out = np.empty((64, 64, len(colours)), np.uint8)
    bytewise.resized_crop(np.atleast_3d(image), np.float32(box), mode, out)
    assert np.abs(out[:, :: -1 if flip else 1] - np.atleast_3d(wanted).astype(int)).max() <= 2


def test_photographs_give_the_same_views_on_any_threads_and_nearly_so_on_the_gpu_path(monkeypatch):
    Path("images").mkdir()
    Image.fromarray(PHOTO).save("images/china.jpg")
    source = build_source(config("recipe=imagenet_v2 data.root=images data.limit=null data.size=128"), CPU)
    ids, seeds = np.zeros(8, int), {view: hashed(view, np.arange(8)) for view in (0, 1)}
    quick = source.views(ids, seeds)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert all(map(torch.equal, source.views(ids, seeds), quick))
    monkeypatch.setattr(moco.system.device, "GPU_PATH", {"cpu"})
    levels = (torch.stack(source.views(ids, seeds)) - torch.stack(quick)).abs() * 255 * 0.225
    assert levels.mean() < 0.5 and levels.max() < 6
