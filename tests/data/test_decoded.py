import logging
import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from moco.data import cache
from moco.data.draws import hashed
from moco.data.images import decode
from moco.data.images import decoded as caching
from moco.data.known import Known
from moco.runs.opening import build_source
from moco.system.files import cache_folder
from tests.helpers import CPU, config, image_folder, trainer

FOLDER = "data.name=folder data.root=images data.size=16 augment.crop=0.5"  # 27 pixels enlarge no crop
IDS = np.arange(12)
SEEDS = {view: hashed(view, IDS) for view in (0, 1)}


@pytest.fixture(autouse=True)
def images(isolated):
    root = image_folder(Path("images"), each=4, size=(30, 36))
    Image.open(root / "train/blue/0.png").resize((200, 100)).save(root / "train/blue/0.png")
    return root


def opened(text="data.cache=disk", passes=5, known=None):
    source = build_source(config(FOLDER, text), CPU, known)
    source.expect(passes * source.size)
    return source


def kept():
    return sorted(cache_folder().glob("decoded/*.pixels"))


def same_views(first, second):
    return all(map(torch.equal, first.views(IDS, SEEDS), second.views(IDS, SEEDS)))


@pytest.mark.parametrize("place", ["auto", "memory", "disk"])
def test_the_cache_holds_the_training_images_and_changes_no_view(images, place):
    cached, plain = opened(f"data.cache={place}"), opened("data.cache=none")
    decoded, files = cached.images.decoded, sorted(images.glob("train/*/*"))
    assert plain.images.decoded is None and len(kept()) == (place == "disk")
    assert decoded.shapes.tolist() == [[27, 54]] + [[30, 36]] * 11 + [[0, 0]] * 12
    assert decoded.pixels[decoded.offsets[1] :].tobytes() == b"".join(Image.open(path).tobytes() for path in files[1:])
    wanted = plain.views(IDS, SEEDS)
    shutil.rmtree(images)
    assert all(map(torch.equal, cached.views(IDS, SEEDS), wanted)) and cached.inputs == plain.inputs


def test_only_training_that_comes_back_to_its_images_fills_it():
    assert trainer(FOLDER, "train.batch_size=8 train.steps=3").learner.planner.source.images.decoded is not None
    assert trainer(FOLDER, "train.batch_size=8 train.steps=2").learner.planner.source.images.decoded is None
    assert opened("data.stream=true").images.decoded is None
    assert build_source(config(FOLDER, "data.cache=disk"), CPU).images.decoded is None and not kept()


def test_a_run_that_began_without_a_bound_goes_on_without():
    like = replace(opened("").inputs[0], decoded_side=None)
    source = opened(known=Known([like]))
    assert not source.images.bytewise and source.inputs == [like] and not kept()


def test_a_second_run_decodes_nothing(monkeypatch):
    first, calls, bounded = opened(), [], decode.bounded
    monkeypatch.setattr(caching, "_PROBED", 1)
    monkeypatch.setattr(decode, "bounded", lambda *given: calls.append(1) or bounded(*given))
    assert same_views(first, opened()) and len(calls) == 1


@pytest.mark.parametrize("length", [0, 7, 5000, -1])
def test_a_cut_file_is_made_again(length):
    opened()
    (path,) = kept()
    whole = path.read_bytes()
    path.write_bytes(whole[:length])
    path.with_name(f".{16 * 'a'}.pixels.partial").write_bytes(b"half")
    opened()
    assert path.read_bytes() == whole and not list(path.parent.glob(".*"))


def test_a_changed_image_or_size_is_never_read_from_an_earlier_cache(images):
    before = opened()
    Image.new("RGB", (36, 30), "white").save(images / "train/red/1.png")
    assert same_views(opened(), opened("data.cache=none")) and not same_views(opened(), before)
    assert opened("data.cache=disk data.size=20").images.decoded.shapes[0].tolist() == [33, 66]


def test_an_unreadable_image_leaves_no_cache(images, caplog, monkeypatch):
    monkeypatch.setattr(caching, "_PROBED", 1)
    source = build_source(config(FOLDER, "data.cache=disk"), CPU)
    (images / "train/red/3.png").write_bytes(b"")
    source.expect(100)
    assert source.images.decoded is None and "red/3.png has changed" in caplog.text
    assert {path.name for path in cache_folder().glob("decoded/*")} <= {"writing.lock"}


def free_space(monkeypatch, total):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=total - sum(path.stat().st_size for path in kept()))
    )


def test_auto_goes_by_the_memory_and_the_disk(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(caching, "_SMALL_BYTES", 1000)  # these take 40,014
    free_space(monkeypatch, 70_000)
    assert opened("").images.decoded is not None and not kept() and "in memory instead" in caplog.text
    assert opened().images.decoded is None and "XDG_CACHE_HOME moves it" in caplog.text
    free_space(monkeypatch, 90_000)
    monkeypatch.setattr(caching, "_memory", lambda: 70_000)
    assert opened("").images.decoded is None and opened("data.cache=memory").images.decoded is None
    monkeypatch.setattr(caching, "_memory", lambda: 90_000)
    assert opened("").images.decoded is not None and len(kept()) == 1


def test_writing_stops_where_the_estimate_was_too_low(monkeypatch, caplog):
    monkeypatch.setattr(caching, "subset", lambda *_: [1])  # a small one
    free_space(monkeypatch, 79_000)
    assert opened().images.decoded is None and not kept() and "there is room for" in caplog.text


def test_an_earlier_cache_makes_room_unless_it_is_in_use(monkeypatch):
    free_space(monkeypatch, 120_000)
    running, (first,) = opened(), kept()
    assert opened("data.cache=disk data.size=17").images.decoded is None and kept() == [first]
    del running
    assert opened("data.cache=disk data.size=17").images.decoded is not None and not first.exists()


def test_what_no_run_has_used_for_a_month_is_removed():
    running, folder, long_ago = opened(), cache_folder(), time.time() - 31 * 86400
    a, b, c = (16 * letter for letter in "abc")
    Path("mine").mkdir()
    (folder / f"containers/{c}.data").symlink_to(Path("mine/linked").absolute())
    stay = [f"containers/{a}.arrow", f"containers/{a}.lock", f"containers/{c}.data", "cifar-10-python.tar.gz"]
    stay += ["containers/notes.txt", "decoded/mine.pixels", "keys_of_mine"]
    go = [f"containers/{b}.arrow", f"containers/{b}.data", f"decoded/{c}.pixels", f"keys_glance-{c}"]
    stay, go = [folder / name for name in stay] + kept(), [folder / name for name in go]
    for path in stay + go:
        path.touch()
        os.utime(path, (long_ago, long_ago))
    cache.note_use(folder / f"containers/{a}.lock")
    cache.remove_old()
    assert all(path.exists() for path in stay) and not any(path.exists() for path in go) and running.size
