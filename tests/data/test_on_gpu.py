"""The GPU's way to views of photographs. On a CPU, Triton's interpreter runs its kernel."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from moco.data.draws import hashed
from moco.errors import MocoError
from moco.runs.opening import build_source
from tests.helpers import CPU, config, finish, start

pytest.importorskip("triton")


def photographs(folder):
    """Three that a GPU decodes, and five kinds that it leaves to the host."""
    folder.mkdir(parents=True, exist_ok=True)
    random, turned = np.random.default_rng(0), Image.Exif()
    turned[0x0112] = 6

    def picture(width, height):
        coarse = Image.fromarray(random.integers(80, 180, (3, 3, 3), dtype=np.uint8))
        return coarse.resize((width, height), Image.Resampling.BICUBIC)

    for index, size in enumerate([(48, 32), (33, 51), (200, 30)]):
        picture(*size).save(folder / f"{index}.jpg", quality=95)
    picture(48, 32).save(folder / "3.jpg", progressive=True)
    picture(48, 32).save(folder / "4.jpg", exif=turned)
    picture(48, 32).convert("CMYK").save(folder / "5.jpg")
    picture(400, 300).save(folder / "6.jpg")
    picture(48, 32).save(folder / "7.png")


def check_photographs(device, cache):
    from moco.data.images import gpu

    photographs(Path(f"in-{cache}/train/all"))
    settings = config(f"recipe=folder data.root=in-{cache} data.size=16 data.cache={cache} train.batch_size=8")
    host = build_source(settings, CPU).images
    there = build_source(settings, device).images
    if device == CPU:
        with patch.object(gpu, "trusted", return_value=True):
            there = gpu.OnGpu(host.files, host.augmenter, settings.data)
    rows = np.arange(8)
    there.expect(rows, 100)
    seeds = {view: hashed(view, rows) for view in (0, 1)}
    with patch.object(gpu, "decode_batch", wraps=gpu.decode_batch) as decoder:
        found, expected = (torch.stack(images.fetch(rows, seeds)()).cpu().float() for images in (there, host))
    assert [len(call.args[0]) for call in decoder.call_args_list] == ([3] if cache == "none" else [])
    assert (found - expected).abs().mean((2, 3, 4)).max() < 1.5
    if cache == "none":
        file = Path("in-none/train/all/0.jpg")
        file.write_bytes(file.read_bytes()[:-90])
        with pytest.raises(MocoError, match=r"0\.jpg has changed"):
            there.fetch(rows, seeds)()


def check_the_crop_kernel(device):
    from moco.data.views.crop_kernel import kernel_trial

    for channels, mode in ((3, "bilinear"), (1, "bicubic")):
        for found, expected in zip(*kernel_trial(device, channels, mode, 18)):
            assert (found - expected).abs().max() < 0.51


def test_the_views_are_the_hosts_under_the_interpreter():
    script = "from tests.data.test_on_gpu import *; check_the_crop_kernel(CPU); "
    script += "check_photographs(CPU, 'none'); check_photographs(CPU, 'memory'); print('same')"
    assert "same" in finish(start("-c", script, TRITON_INTERPRET="1"))
