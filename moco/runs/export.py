"""`moco export`, and loading what it writes."""

import json
import logging
from pathlib import Path

from safetensors.torch import save
from torch import nn

from moco.errors import MocoError
from moco.system.files import atomic, require_new
from moco.system.formats import FORMAT
from moco.models.backbones import create_backbone
from moco.runs.start import backbone_name
from moco.runs.trained import load_trained
from moco.runs.weights import description_in, load_exactly, read_export, stock_model

log = logging.getLogger("moco")


def _write(path: Path, module: nn.Module, metadata: dict[str, str]) -> None:
    # Copies, since safetensors refuses tied tensors.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in module.state_dict().items()}
    with atomic(path) as file:
        file.write(save(tensors, metadata))
    log.info("Wrote %s", path)


def export(run: Path, out: Path) -> None:
    """One file a tower. Two towers match only through their heads, so those go into a third file."""
    if out.suffix.lower() != ".safetensors":
        raise MocoError(f"{out} must end in .safetensors.")
    require_new(out)
    trained = load_trained(run, {}, {"train.device": "cpu"})
    config, towers = trained.config, [trained.encoder.tower(view) for view in range(len(trained.inputs))]
    paths = [out, out.with_suffix(".second.safetensors")][: len(towers)]
    heads = nn.ModuleDict({name: tower.head for name, tower in zip(("first", "second"), towers)})
    heads_path = out.with_suffix(".heads.safetensors") if len(towers) > 1 and heads.state_dict() else None
    require_new(*paths, *filter(None, [heads_path]))
    for side, (path, tower) in enumerate(zip(paths, towers)):
        description = {"format": FORMAT, "config": config.model_dump(), "inputs": trained.inputs, "side": side}
        metadata = {
            "format": "pt",
            "backbone": backbone_name(config, trained.inputs, side),
            "preprocessing": json.dumps(trained.inputs[side]),
            "moco": json.dumps(description),
        }
        _write(path, stock_model(tower.backbone), metadata)
    if heads_path:
        _write(heads_path, heads, {"format": "pt"})


def load_backbone(path: str | Path) -> nn.Module:
    """The exported backbone in evaluation mode, whatever its stem. For text, the Hugging Face model.

    Its `preprocessing` describes the input that it was trained on.
    """
    path = Path(path)
    weights, metadata = read_export(path)
    description = description_in(metadata, path)
    spec, small_stem = description["inputs"][description["side"]], description["config"]["model"]["small_stem"]
    model = stock_model(create_backbone(metadata["backbone"], spec, small_stem=small_stem))
    load_exactly(model, weights, path)
    model.preprocessing = spec
    if stock := getattr(model, "pretrained_cfg", None):  # which timm's own transforms read
        stock |= {
            "input_size": (spec["channels"], spec["size"], spec["size"]),
            "mean": tuple(spec["mean"]),
            "std": tuple(spec["std"]),
            "crop_pct": spec["centre_crop"],
            "crop_mode": "squash" if spec.get("squash") else "center",
            "interpolation": spec.get("interpolation", "bilinear"),
        }
    return model.eval()
