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
from moco.data.order import Order
from moco.data.plan import Planner
from moco.data.spec import ImageSpec, InputSpec
from moco.data.tasks import plan_tasks
from moco.distributed.collectives import world_size
from moco.distributed.job import Job
from moco.errors import MocoError
from moco.evaluation.continual import ContinualEvaluator
from moco.evaluation.evaluator import Evaluator
from moco.methods.bank import Bank
from moco.methods.method import Method
from moco.methods.two_views import TwoViews
from moco.models.backbones import feature_width
from moco.models.encoder import Encoder, Tower, mlp, run_tower
from moco.models.fused import already_fused
from moco.runs.opening import training_source
from moco.runs.parts import Parts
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
    width = feature_width(backbone, spec)
    if (share := config.augment.grow_from) < 1 and isinstance(spec, ImageSpec):
        try:
            feature_width(backbone, replace(spec, size=round(share * spec.size)))
        except MocoError as error:
            raise MocoError(f"{model.backbone} reads inputs of one size only. Set augment.grow_from=1.") from error
    head: nn.Module = nn.Identity()
    if model.head != "none":
        hidden, norm = [model.hidden] * (model.head_layers - 1) * (model.head == "mlp"), model.head_norm
        head, width = mlp([width, *hidden, model.dim], norm, end_in_norm=norm), model.dim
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
        part = replace(part, target=Bank if config.uses_bank else TwoViews)
    with seeded(config.seed):
        return part.load()(**config.arguments(part, Parts(config, encoder, planner)))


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
    apart, towers = train.backbone_lr is not None or train.head_steps > 0, method.encoder.towers
    backbone = [p for tower in towers for p in tower.get_submodule("backbone").parameters()] if apart else []
    scaled, muon = train.precision == "fp16", None
    if train.optimizer == "muon":
        dtype = torch.bfloat16 if train.precision == "bf16" else torch.float32
        muon = Muon(matrices(method.modules()), train.lr and train.muon_lr / train.lr, train.muon_decay, dtype)
    return Optimizer(method.parameters(), train.optimizer, train.weight_decay, scaled, backbone, train.clip, muon)


def build_learner(config: Config, planner: Planner, encoder: Encoder, job: Job, done: int = 0) -> Learner:
    train, method = config.train, build_method(config, encoder, planner)
    optimizer = _optimizer(train, method)
    foreign = [str(part) for part in config.step_parts if not part.traits.capturable and part.foreign]
    learner = Learner(
        method,
        planner,
        optimizer,
        lambda step: rates(train, planner.order.stage(step), step),
        job,
        train.graph,
        foreign,
    )
    if _compiles(config, planner, done):
        log.info("The first steps take longer: they are compiled. train.compile=false skips that.")
        if train.compile is True or not already_fused(encoder.tower(0).backbone):
            compiled = Compiled(run_tower, "the encoder")
            for copy in (module for module in method.modules() if isinstance(module, Encoder)):
                copy.run = compiled
        if on_gpu_path(planner.device):  # there the cost is the number of kernels; a CPU gains little
            learner.make = Compiled(learner.make, "augmentation")
    return learner


def build_trainer(config: Config, device: torch.device, job: Job, saved: dict[str, Any] | None = None) -> Trainer:
    """`config` must have its precision resolved."""
    source, train = training_source(config, device, saved), config.train
    if not saved and len(source.inputs) > 1 and config.method_part.traits.stores and not config.method.symmetric:
        raise MocoError(
            f"{config.data.name} data has two towers, and {config.method.name} would never train the second, "
            "which makes the keys. Set method.symmetric=true, or use pairs or clip."
        )
    if source.size < train.batch_size:
        raise MocoError(f"train.batch_size={train.batch_size} exceeds the {source.size} training samples. Lower it.")
    if config.eval.metrics and source.benchmark is None:
        log.info("No accuracy is reported: the data has no held-out split with labels or scores.")

    tasks = (
        plan_tasks(source.labels, config.continual, config.seed)
        if config.continual.tasks and source.labels is not None
        else []
    )
    pools = [task.pool for task in tasks] or [np.arange(source.size)]
    order = Order(pools, train.batch_size, config.seed, train.epochs, train.steps)
    evaluator = ContinualEvaluator(config, source, device, tasks, order) if tasks else Evaluator(config, source, device)
    encoder = build_encoder(config, source.inputs, device, initialise=not saved)
    encoder.limit(train.micro_batch, train.batch_size // world_size())
    learner = build_learner(
        config, Planner(source, order, device, config.augment.grow_from), encoder, job, saved["step"] if saved else 0
    )
    trainer = Trainer(learner, evaluator, job, train.log_every, train.checkpoint_every)
    if saved:
        trainer.load_state_dict(saved)
    source.expect((order.steps - trainer.step) * train.batch_size)
    return trainer
