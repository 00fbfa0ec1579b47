"""`moco export`, and loading what it writes."""

import json
import logging
from pathlib import Path

from safetensors.torch import save
from torch import nn

from moco.build import backbone_name
from moco.errors import MocoError
from moco.files import atomic, require_new
from moco.formats import FORMAT
from moco.models.backbones import create_backbone
from moco.trained import load_trained, read_description
from moco.weights import load_exactly, read_export, stock_model

log = logging.getLogger("moco")


def _write(path: Path, module: nn.Module, metadata: dict[str, str]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in module.state_dict().items()}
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
    """The exported backbone in evaluation mode, whatever its stem. For text, the Hugging Face model."""
    path = Path(path)
    description, (weights, metadata) = read_description(path), read_export(path)
    spec, small_stem = description["inputs"][description["side"]], description["config"]["model"]["small_stem"]
    model = stock_model(create_backbone(metadata["backbone"], spec, small_stem=small_stem))
    load_exactly(model, weights, path)
    return model.eval()
