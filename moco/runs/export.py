"""`moco export`, and loading what it writes."""

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor, nn

from moco.config import plugins, registry
from moco.config.parse import as_saved, from_saved
from moco.data.spec import ImageSpec, InputSpec, TextSpec, spec_from
from moco.errors import MocoError, first_line
from moco.models.backbones import blank_input, create_backbone
from moco.models.sentence_folder import write_sentence_folder
from moco.models.text import TextBackbone
from moco.runs.start import backbone_name
from moco.runs.trained import Trained, load_trained
from moco.runs.weights import description_in, load_exactly, read_export, stock_model
from moco.system.files import atomic, require_new
from moco.system.formats import FORMAT
from moco.system.seeding import seeded

log = logging.getLogger("moco")


def _write(path: Path, module: nn.Module, metadata: dict[str, str]) -> None:
    # Copies, since safetensors refuses tied tensors.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in module.state_dict().items()}
    with atomic(path) as file:
        file.write(save(tensors, metadata))
    log.info("Wrote %s", path)


def _export_folder(trained: Trained, out: Path) -> None:
    """It ends in the layer that the run is scored on, and so gives the features of `moco embed`."""
    config, tower, spec = trained.config, trained.encoder.tower(0), trained.inputs[0]
    if not isinstance(tower.backbone, TextBackbone) or not isinstance(spec, TextSpec):
        raise MocoError(f"{out} must end in .safetensors. Only a model of text alone is exported as a folder.")
    head = tower.head if config.eval.layer == "head" else nn.Identity()
    name, similarity = config.model.backbone, config.method.similarity
    try:
        with TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as partial:
            folder = Path(partial, out.name)
            folder.mkdir()
            write_sentence_folder(folder, tower.backbone, head, name, spec, similarity, config.data.prompted)
            require_new(out)
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        raise MocoError(f"Cannot write {out}: {first_line(error)}") from error
    log.info("Wrote %s, which SentenceTransformer(%r) loads.", out, str(out))


def export(run: Path, out: Path) -> None:
    require_new(out)
    trained = load_trained(run, {}, {"train.device": "cpu"})
    (_export_files if out.suffix.lower() == ".safetensors" else _export_folder)(trained, out)


def _export_files(trained: Trained, out: Path) -> None:
    """One file a tower. Two towers match only through their heads, so those go into a third file."""
    config, towers = trained.config, [trained.encoder.tower(view) for view in range(len(trained.inputs))]
    paths = [out, out.with_suffix(".second.safetensors")][: len(towers)]
    heads = nn.ModuleDict({name: tower.head for name, tower in zip(("first", "second"), towers)})
    heads_path = out.with_suffix(".heads.safetensors") if len(towers) > 1 and heads.state_dict() else None
    require_new(*paths, *filter(None, [heads_path]))
    for side, (path, tower) in enumerate(zip(paths, towers)):
        description = {"format": FORMAT, "config": as_saved(config), "side": side, **trained.known.as_saved()}
        metadata = {
            "format": "pt",
            "backbone": backbone_name(config, trained.inputs, side),
            "preprocessing": json.dumps(trained.inputs[side].as_dict()),
            "moco": json.dumps(description),
        }
        _write(path, stock_model(tower.backbone), metadata)
    if heads_path:
        _write(heads_path, heads, {"format": "pt"})


def load_backbone(path: str | Path) -> nn.Module:
    """The exported backbone in evaluation mode, whatever its stem. For text, the Hugging Face model.

    Its `preprocessing` describes the input that it was trained on.
    """
    plugins.load()
    path = Path(path)
    weights, metadata = read_export(path)
    description = description_in(metadata, path)
    from_saved(description["config"])
    spec = spec_from(description["inputs"][description["side"]])
    with seeded(0):
        return stock_backbone(metadata["backbone"], description["config"], spec, weights, path)


def stock_backbone(
    name: str, config: dict[str, Any], spec: InputSpec, weights: dict[str, Tensor], origin: Path
) -> nn.Module:
    """As its own library builds it, with plain BatchNorm. `config` is as a run saves it."""
    part = registry.find("model.backbone", name)
    options = config.get(name) if part and part.options.model_fields else None
    model = stock_model(create_backbone(name, spec, small_stem=config["model"]["small_stem"], options=options))
    if any(map(nn.parameter.is_lazy, model.parameters())):
        model(blank_input(spec))
    load_exactly(model, weights, origin)
    model.preprocessing = spec.as_dict()  # type: ignore[assignment]
    stock = getattr(model, "pretrained_cfg", None)  # which timm's own transforms read
    if stock and isinstance(spec, ImageSpec):
        stock |= {
            "input_size": spec.shape,
            "mean": tuple(spec.mean),
            "std": tuple(spec.std),
            "crop_pct": spec.centre_crop,
            "crop_mode": "squash" if spec.squash else "center",
            "interpolation": spec.interpolation,
        }
    return model.eval()
