"""The tutorial's own commands, on a tiny model and a few images."""

import csv
import re
import shlex
from pathlib import Path

import moco
from moco.commands.main import main
from moco.runs.folder import RunFolder
from tests.helpers import ROOT, image_folder
from tests.models.test_image_weights import publish


def test_the_tutorial_runs_from_preview_to_export():
    text = (ROOT / "docs/tutorial.md").read_text()
    publish()
    image_folder(Path("photos"), splits=["train"], each=30, size=(40, 32))
    settings = re.search(r"```yaml\n(.*?)```", text, re.S)[1].replace("size: 96", "size: 32")
    Path("flowers.yaml").write_text(settings + "model: {backbone: local-dir:tiny}")
    smaller = {"resnet18": "local-dir:tiny", "roses": "red", "64,256,1024 seed=0,1": "32,64"}
    for line in re.findall(r"^moco (.+)", text, re.M):
        for old, new in smaller.items():
            line = line.replace(old, new)
        assert main(shlex.split(line)) == 0, line

    assert RunFolder("runs/adapted").summary()["knn_untrained"] == RunFolder("runs/published").summary()["knn"]
    assert all(Path(name).stat().st_size for name in ("preview.png", "comparison/report.html", "matches.html"))
    assert {path.suffix for path in Path("comparison/figures").iterdir()} == {".svg", ".pdf", ".csv"}
    with open("matches.csv", encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 30 * 10
    assert list(moco.load_backbone("encoder.safetensors").parameters())
