"""From settings to objects."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from moco.config.parse import amend
from moco.config.schema import Config, Train
from moco.data.draws import subset
from moco.data.order import Order
from moco.data.plan import Planner
from moco.data.source import Source
from moco.data.spec import ImageSpec, InputSpec
from moco.data.tasks import plan_tasks
from moco.distributed.collectives import world_size
from moco.distributed.job import Job
from moco.errors import MocoError, first_line
from moco.evaluation.continual import ContinualEvaluator
from moco.evaluation.evaluator import Evaluator
from moco.methods.in_batch import TwoViews
from moco.methods.method import Method
from moco.methods.moco import MemoryBank
from moco.models.backbones import feature_width
from moco.models.batchnorm import GroupedBatchNorm
from moco.models.encoder import Encoder, Tower, mlp, run_tower
from moco.models.fused import already_fused
from moco.models.whitening import first_convolution, whiten
from moco.runs.opening import training_source
from moco.runs.parts import Parts, view_shapes
from moco.runs.start import start_backbone
from moco.system.device import DTYPES, choose_precision, on_gpu_path
from moco.system.seeding import seeded
from moco.training.compiled import Compiled
from moco.training.loop import Trainer
from moco.training.muon import Muon, matrices
from moco.training.optimizer import Optimizer
from moco.training.schedule import rates
from moco.training.step import Learner

log = logging.getLogger("moco")
_WHITENED_ON = 128  # images
_REPAYS_COMPILING = 5e10  # input values still to come on one rank: 326 epochs of CIFAR, or 330,000 views of 224 pixels


def with_precision(config: Config, device: torch.device) -> Config:
    return amend(config, {"train.precision": choose_precision(config.train.precision, device)})


def _tower(config: Config, inputs: Sequence[InputSpec], side: int, initialise: bool) -> tuple[Tower, int]:
    model, spec = config.model, inputs[side]
    backbone = start_backbone(config, inputs, side, initialise)
    if model.freeze_patches and side == 0:
        if not hasattr(backbone, "patch_embed"):
            raise MocoError(f"model.freeze_patches needs a ViT, which {model.backbone} is not.")
        backbone.get_submodule("patch_embed").requires_grad_(False)
    if model.whiten and side == 0:
        first_convolution(backbone).weight.requires_grad_(False)
    width = feature_width(backbone, spec)
    if config.augment.grow_from < 1 and isinstance(spec, ImageSpec):
        try:
            feature_width(backbone, replace(spec, size=round(config.augment.grow_from * spec.size)))
        except MocoError as error:
            raise MocoError(f"{model.backbone} reads inputs of one size only. Set augment.grow_from=1.") from error
    head: nn.Module = nn.Identity()
    if model.head != "none":
        hidden = [model.hidden] * (model.head_layers - 1) if model.head == "mlp" else []
        head, width = mlp([width, *hidden, model.dim], model.head_norm, end_in_norm=model.head_norm), model.dim
    predictor = (
        mlp([width, model.hidden, width], True, model.predictor_norm) if config.method_part.traits.predictor else None
    )
    return Tower(backbone, head, predictor), width


def build_encoder(
    config: Config, inputs: Sequence[InputSpec], device: torch.device, initialise: bool = True
) -> Encoder:
    """Without `initialise`, published and warm-start weights are not fetched: a checkpoint is about to be loaded."""
    with seeded(config.seed):
        towers, widths = zip(*(_tower(config, inputs, side, initialise) for side in range(len(inputs))))
    if len(set(widths)) > 1:
        raise MocoError(f"The two towers give {widths[0]} and {widths[1]} features. Set model.head=linear.")
    cosine, dtype = config.method.similarity == "cosine", DTYPES[config.train.precision]
    return Encoder(towers, widths[0], config.group_size, cosine, dtype).to(device)


def build_method(config: Config, encoder: Encoder, planner: Planner) -> Method:
    if planner.source.needs_dropout and not encoder.has_dropout and not config.uses_labels:
        raise MocoError(f"{config.model.backbone} has no dropout, so the two views of a text would be identical.")
    part = config.method_part
    if part.traits.forms and (config.uses_bank or config.two_views):
        part = replace(part, target=MemoryBank if config.uses_bank else TwoViews)
    parts = Parts(config, encoder, planner)
    with seeded(config.seed):
        method = part.load()(**config.arguments(part, parts))
    _check_views(config, method, parts.view_count, view_shapes(planner.source), planner.device)
    return method


def _check_views(
    config: Config, method: Method, count: int, shapes: list[tuple[int, ...]], device: torch.device
) -> None:
    """The method must take the views that are made, and the encoder must read each of their `shapes`."""
    taken = {*method.views, *method.key_views}
    if not taken <= set(range(count)):
        raise MocoError(
            f"{config.method_part} takes views {sorted(taken)}, and only {count} are made, from 0. "
            "For more, set augment.views to a part that makes them."
        )
    has_queue = config.method_part.traits.keys_without_store and config.stores_features and not config.uses_bank
    if has_queue and 1 not in method.key_views:
        raise MocoError(f"{config.method_part} takes `store`, which holds view 1's keys. Put 1 in its `key_views`.")
    unused = [view for view in range(2, len(shapes)) if view not in taken]
    if unused:
        raise MocoError(
            f"{config.views_part} makes {count} views, and {config.method_part} would ignore view {unused[0]}. "
            "Use a method whose `views` has them all."
        )
    for shape in sorted(set(shapes[1:]) - set(shapes[:1])):
        try:
            method.encoder.eval().embed(torch.zeros(2, shapes[0][0], *shape[1:], device=device), layer="head")
        except Exception as error:  # a foreign model can fail in any way
            raise MocoError(
                f"{config.views_part} makes views of {shape[1]} × {shape[2]}, which {config.model.backbone} cannot "
                f"read ({first_line(error)}). Use a backbone that takes any size, such as a ResNet, or register a "
                "ViT with timm's dynamic_img_size=True."
            ) from error
        method.encoder.train()


def _compiles(config: Config, planner: Planner, done: int) -> bool:
    spec, each = planner.source.inputs[0], planner.size // world_size()
    if not isinstance(spec, ImageSpec):
        return False
    if config.train.compile != "auto":
        return config.train.compile
    values = (planner.order.steps - done) * each * spec.channels * spec.size**2
    # A BatchNorm group that spans ranks would cut the encoder into a graph for each layer.
    return planner.device.type == "cuda" and values >= _REPAYS_COMPILING and each >= config.group_size


def _optimizer(train: Train, method: Method) -> Optimizer:
    backbones = [tower.get_submodule("backbone") for tower in method.encoder.towers]
    own_rate = train.backbone_lr is not None or train.head_steps > 0
    backbone = [weight for one in backbones for weight in one.parameters()] if own_rate else []
    scaled, muon = train.precision == "fp16", None
    if train.optimizer == "muon":
        dtype = torch.bfloat16 if train.precision == "bf16" else torch.float32
        muon = Muon(matrices(method, backbones), train.muon_decay, dtype)
        if not muon.matrices:
            raise MocoError("train.optimizer=muon finds no hidden linear layer or convolution here. Use sgd or adamw.")
    return Optimizer(method.parameters(), train.optimizer, train.weight_decay, scaled, backbone, train.clip, muon)


def _thaw_as_saved(method: Method, saved: dict[str, Any]) -> None:
    """Runs of formats 1 and 2 trained BatchNorm weights that the backbone had frozen, and their optimisers show it."""
    norms = [layer for layer in method.encoder.modules() if isinstance(layer, GroupedBatchNorm)]
    frozen = [weight for layer in norms for weight in layer.parameters() if not weight.requires_grad]
    if len(saved["optimizer"]["state"]) == sum(weight.requires_grad for weight in method.parameters()) + len(frozen):
        for weight in frozen:
            weight.requires_grad_()


def build_learner(
    config: Config, planner: Planner, encoder: Encoder, job: Job, saved: dict[str, Any] | None = None
) -> Learner:
    train, method = config.train, build_method(config, encoder, planner)
    if saved:
        _thaw_as_saved(method, saved)
    optimizer = _optimizer(train, method)
    foreign = [str(part) for part in config.step_parts if not part.traits.capturable and part.foreign]
    objective = [part for part in (config.method_part, config.loss_part) if part and part.foreign]
    if any(part.traits.per_process for part in objective):
        objective = []
    learner = Learner(
        method,
        planner,
        optimizer,
        lambda step: rates(train, planner.order.stage(step), step),
        job,
        train.graph,
        foreign,
        " or ".join(map(str, objective)),
    )
    if _compiles(config, planner, saved["step"] if saved else 0):
        log.info("The first steps take longer: they are compiled. train.compile=false skips that.")
        if train.compile is True or not already_fused(encoder.tower(0).backbone):
            compiled = Compiled(run_tower, "the encoder")
            for copy in learner.encoders:
                copy.run = compiled
        if on_gpu_path(planner.device):  # there the cost is the number of kernels; a CPU gains little
            learner.make = Compiled(learner.make, "augmentation")
    return learner


def build_trainer(
    config: Config, device: torch.device, job: Job, saved: dict[str, Any] | None = None, source: Source | None = None
) -> Trainer:
    """`config` must have its precision resolved, and no open setting. `source` is its data, if that is open already."""
    source, train = source or training_source(config, device, saved), config.train
    if not saved and len(source.inputs) > 1 and config.method_part.traits.stores and not config.method.symmetric:
        raise MocoError(
            f"{config.data.name} data has two towers, and {config.method.name} would never train the second, "
            "which makes the keys. Set method.symmetric=true, or use pairs or clip."
        )
    if source.size < train.batch_size:
        advice = "Lower it"
        if source.size < (config.model.bn_group or 0):
            advice = f"Set train.batch_size={source.size} model.bn_group={source.size}"
        raise MocoError(f"train.batch_size={train.batch_size} exceeds the {source.size} training samples. {advice}.")
    if config.eval.metrics and source.benchmark is None:
        advice = "" if source.labels is None else " Set data.held_out=validation, or for images data.test_classes."
        log.info("No accuracy is reported: the data has no held-out split with labels or scores.%s", advice)

    tasks = (
        plan_tasks(source.labels, config.continual, config.seed)
        if config.continual.tasks and source.labels is not None
        else []
    )
    pools = [task.pool for task in tasks] or [np.arange(source.size)]
    order = Order(pools, train.batch_size, config.seed, train.epochs, train.steps, source.labels, train.per_class)
    evaluator = ContinualEvaluator(config, source, device, tasks, order) if tasks else Evaluator(config, source, device)
    encoder = build_encoder(config, source.inputs, device, initialise=not saved)
    if config.model.whiten and not saved:
        images = source.samples().read(subset(source.size, _WHITENED_ON))
        whiten(first_convolution(encoder.tower(0).backbone), images)
    encoder.set_micro_batch(train.micro_batch, train.batch_size // world_size())
    learner = build_learner(config, Planner(source, order, device, config.augment.grow_from), encoder, job, saved)
    trainer = Trainer(learner, evaluator, job, train.log_every, train.checkpoint_every)
    if saved:
        trainer.load_state_dict(saved)
    source.expect((order.steps - trainer.step) * train.batch_size)
    return trainer
