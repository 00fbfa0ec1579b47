"""`moco train`: claim a run folder, start or resume, and sum up."""

import gc
import logging
import time
from contextlib import ExitStack
from functools import partial

import torch

from moco.config.parse import amend, as_saved
from moco.config.registry import Part
from moco.config.schema import Config
from moco.distributed.collectives import world_size
from moco.distributed.job import Job, join, local_rank
from moco.errors import MocoError
from moco.evaluation.colour import colour_accuracy
from moco.runs import checkpoint, record, shortcut
from moco.runs.best_checkpoint import Evaluations, require_keepable
from moco.runs.budget import decide
from moco.runs.build import build_trainer, with_precision
from moco.runs.extend import Origin, find_origin
from moco.runs.folder import Row, RunFolder
from moco.runs.opening import build_source, training_source
from moco.runs.recorder import Recorder
from moco.runs.summary import provenance, summarise
from moco.runs.wandb_logger import answer_agent
from moco.system.device import choose_device, device_name, peak_memory_mb, tune_process
from moco.system.files import exclusive
from moco.system.formats import write_json
from moco.training.loop import Trainer
from moco.training.memory import GraphsTookTheMemory, explaining_memory
from moco.training.step import divergence

log = logging.getLogger("moco")


def train(config: Config, began: float | None = None) -> Row:
    """Train as `config` says, or continue, and return the summary (on rank 0).

    `train.minutes` count from `began`, by `time.monotonic`, or else from now.
    """
    began = time.monotonic() if began is None else began
    try:
        return _launch(config, began)
    except GraphsTookTheMemory:
        pass  # left before the next launch, since its traceback holds the tensors
    gc.collect()
    log.warning("Out of memory beside the CUDA graphs. The run resumes from its last checkpoint with eager steps.")
    return _launch(amend(config, {"train.graph": False}), began)


def _launch(config: Config, began: float) -> Row:
    device, folder = choose_device(config.train.device, local_rank()), RunFolder(config.out or "")
    with join(device, 60 * config.train.deadline_minutes) as job, ExitStack() as held:
        origin = job.on_leader(lambda: find_origin(config))
        past = origin.folder if origin else folder  # where the steps so far were taken

        def claim() -> tuple[Config, list[str], bool, bool]:
            held.enter_context(exclusive(folder.path))
            settled = folder.continuing(origin.settled(config) if origin else config)
            chosen = list(dict.fromkeys([*folder.chosen(), *config.open_settings]))
            return with_precision(settled, device), chosen, folder.finished, folder.checkpoint.exists()

        resolved, chosen, finished, started = job.on_leader(claim)
        has_past = finished or started or origin
        changed = past.changed_parts(resolved, last=finished) if job.leads and has_past else []
        names = ", ".join(map(str, changed))
        if changed and finished:
            raise MocoError(f"{folder.path} is finished, but with another version of {names}. Choose another `out`.")
        if changed:
            log.warning("The source of %s has changed since this run began. It resumes with the new one.", names)
        if finished:
            job.on_leader(lambda: _require_same_data(resolved, folder))
            log.info("%s is finished already. To train again, choose another `out`.", folder.path)
            if job.leads:
                answer_agent(resolved, folder)
            return folder.summary() if job.leads else {}
        if job.leads and not started and folder.rows() not in ([], origin and past.rows()):
            raise MocoError(f"{folder.path} has metrics but has lost its checkpoint. Choose another `out`.")
        tune_process(device, resolved.train.precision)
        saved = None
        if origin or started:
            saved = origin.state() if origin else checkpoint.load(folder.checkpoint)
        source = training_source(resolved.model_copy(update={"out": str(past.path)}), device, saved)
        if resolved.train.minutes and "train.steps" not in chosen:
            log.info("train.steps is set, so train.minutes is not used.")
        resolved, decision = decide(resolved, source, device, job, began, saved["step"] if saved else 0)
        trainer = build_trainer(resolved, device, job, saved, source)
        trainer.evaluator.untrained = decision.untrained
        held.callback(trainer.learner.capture.release)
        tracking = saved["tracking"] if saved else {}
        del saved  # a second copy of the weights
        _check_against_data(resolved, trainer, origin)
        _announce(resolved, trainer, folder, origin)
        with record.noting_unreadable(folder.path, source), explaining_memory(trainer.learner):
            if job.leads:
                summary = _train_and_record(resolved, trainer, folder, tracking, origin, changed, chosen)
            else:
                summary = _train_only(resolved, trainer, origin)
        job.largest(0)  # nobody leaves before rank 0 has written everything
        return summary


def _require_same_data(config: Config, folder: RunFolder) -> None:
    known = record.known_of(folder)
    record.require_same_data(folder.path, known, build_source(config, torch.device("cpu"), known))


def _check_against_data(config: Config, trainer: Trainer, origin: Origin | None) -> None:
    """What can be judged only once the data is known."""
    order = trainer.order
    require_keepable(config, record.scored_split(trainer.learner.planner.source, config))
    if origin:
        origin.require_longer(trainer.step, order.steps, order.stage(0).steps_per_epoch)
    if order.steps <= config.train.head_steps:
        log.warning(
            "The backbone will not move: all %d steps are among the head's own %d. Raise train.epochs, or lower "
            "train.head_steps.",
            *(order.steps, config.train.head_steps),
        )
    if config.train.head_steps and all(group["backbone"] for group in trainer.learner.optimizer.inner.param_groups):
        log.warning(
            "Nothing learns in the first %d steps, since there is no head. Set train.head_steps=0.",
            config.train.head_steps,
        )
    if order.steps <= config.queue.from_step:
        log.warning(
            "The loss will never read the queue: it starts at step %d, and the run has %d. Lower queue.from_step.",
            *(config.queue.from_step, order.steps),
        )


def _announce(config: Config, trainer: Trainer, folder: RunFolder, origin: Origin | None) -> None:
    planner = trainer.learner.planner
    doing = f"Extending {origin.folder.path}" if origin else "Resuming"
    log.info("%s %s", f"{doing} at step {trainer.step} in" if trainer.step else "Training in", folder.path)
    log.info(
        "%d samples, %d steps, global batch %d (%d on each of %d × %s, BatchNorm groups of %d), %s",
        *(planner.source.size, trainer.order.steps, planner.size, planner.size // world_size(), world_size()),
        *(device_name(planner.device), config.group_size, config.train.precision),
    )


def _train_only(config: Config, trainer: Trainer, origin: Origin | None) -> Row:
    """On every rank but 0."""
    wait = partial(_wait_for_checkpoint, trainer.job)
    trainer.run(lambda row, scores: None, wait, wait if config.train.keep else None, unsaved=bool(origin))
    return {}


def _wait_for_checkpoint(job: Job) -> None:
    """Rank 0 writes it. Once any rank exits, torchrun starts to end the others."""
    job.largest(0)


def _train_and_record(
    config: Config,
    trainer: Trainer,
    folder: RunFolder,
    tracking: Row,
    origin: Origin | None,
    changed: list[Part],
    chosen: list[str],
) -> Row:
    """On rank 0. `changed` are the plugins whose source is not what the steps so far were taken with.

    `chosen` are the settings that the run has decided for itself.
    """
    source, device = trainer.learner.planner.source, trainer.learner.device
    settings = as_saved(config, {part.label: f"several, last {part.digest}" for part in changed if trainer.step})
    folder.write_config(settings | ({"chosen": chosen} if chosen else {}))
    if origin:
        origin.hand_over(folder)
    record.write_record(folder.path, source, config.model.weights)
    about_data = record.describe(source, config)
    recorder = Recorder(config, folder, trainer.step, trainer.order.steps, tracking, about_data["scored_samples"])
    first_step = tracking.get("first_step", 0)

    def save(keep: bool = False) -> None:
        state = trainer.state_dict()
        if not checkpoint.is_finite(state):
            raise divergence(trainer.step, "some weights are")
        about: Row = {"config": settings, **source.known.as_saved()}
        about["tracking"] = recorder.state_dict() | {"first_step": first_step}
        copies = Evaluations.of(config, folder.rows(), first_step).files_to_keep(folder, trainer.step) if keep else []
        checkpoint.save(folder.checkpoint, state | about, copies)
        _wait_for_checkpoint(trainer.job)

    summary = None
    try:
        recorder.show_views(trainer.learner)
        by_colour = colour_accuracy(source, shortcut.IMAGES) if shortcut.at_risk(config) else None
        if too_easy := shortcut.too_easy(config, by_colour, source.size, source.inputs[0].shape):
            log.warning("%s", too_easy)
        trainer.run(recorder.record, save, partial(save, keep=True) if config.train.keep else None, bool(origin))
        rows = folder.rows()
        evaluations = Evaluations.of(config, rows, first_step, recorder.scored)
        summary = summarise(rows, trainer.scores) | trainer.pace.overall() | evaluations.best_checkpoint()
        decline = evaluations.decline()
        if decline:
            summary["ended_below_start"] = True
        if by_colour is not None:
            summary["colour_accuracy"] = by_colour
        if passes := trainer.learner.passes:
            refreshed = summary.get("refresh_samples", 0) / trainer.pace.samples
            summary["encodings_per_sample"] = passes + refreshed + summary.get("mined", 0) / config.train.batch_size
        summary |= {
            "captured": trainer.captured,
            "peak_memory_mb": peak_memory_mb(device),
            "uses_labels": config.uses_labels,
            "batch_size": config.train.batch_size,
            "processes": world_size(),
            "device": device_name(device),
            **about_data,
            **provenance(),
        }
        write_json(folder.details_file, {"scores": trainer.scores, **trainer.evaluator.state})
        write_json(folder.summary_file, summary)
        recorder.publish(trainer.learner)
    finally:
        recorder.close(summary)
    if decline:
        log.warning("%s", decline)
    if "best_step" in summary:
        log.info("%s is from step %d.", folder.best, summary["best_step"])
    log.info("Finished. For plots: moco report %s", folder.path)
    return summary
