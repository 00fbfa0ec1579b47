"""Settings that are each in range but cannot go together."""

from collections.abc import Iterator
from pathlib import Path

from moco.config.registry import SETTING, Part, missing, parts
from moco.config.schema import Config
from moco.errors import MocoError


def metrics_for(config: Config) -> list[Part]:
    """Those that this kind of data allows."""
    source = config.data_part.traits
    fitting = [part for part in parts("eval.metrics") if set(source.tasks) & set(part.traits.tasks)]
    return [part for part in fitting if part.traits.input in (None, source.input or part.traits.input)]


def _data_conflicts(config: Config) -> Iterator[str]:
    data, source, method = config.data, config.data_part.traits, config.method_part.traits
    if source.root == "refused" and data.root:
        yield f"data.root would be ignored, since data.name is {data.name}. For your own images use the folder recipe."
    if source.root == "needed" and not data.root:
        yield f"data.name={data.name} needs data.root, the path of your data."
    for key in ("query_prefix", "passage_prefix", "corpus"):
        if getattr(data, key) and not source.prefixes:
            yield f"data.{key} needs data.name={_having('data.name', 'prefixes')}."
    if (data.mean is None) != (data.std is None):
        yield "Set data.mean and data.std together."
    if data.range is not None and not (len(data.range) == 2 and data.range[0] < data.range[1]):
        yield "data.range is black and then white, such as 0,4095."
    allowed = [part.name for part in metrics_for(config)]
    for metric in config.eval.metrics:
        if metric not in allowed:
            yield f"eval.metrics: {data.name} data has no {metric}. Choose from {', '.join(allowed)}."
    plain_images = source.input in ("image", None) and source.towers == 1
    if config.views_part.foreign and not plain_images:
        yield f"augment.views={config.augment.views} is for plain images."
    stores_queries = config.uses_bank or config.stored_sides or (config.stores_features and method.one_view)
    if config.augment.grow_from < 1 and (not plain_images or stores_queries):
        yield "augment.grow_from is for plain images, and not for a bank, xbm or queue.sides, which store small views."
    if config.model.whiten and source.input not in ("image", None):
        yield "model.whiten is for images."
    if config.eval.probe == "imagenet" and not plain_images:
        yield "eval.probe=imagenet is for images."
    if (config.uses_labels or config.continual.tasks) and "classes" not in source.tasks:
        yield f"{label_user(config)} needs labels, and {data.name} data has none."
    if config.continual.tasks and config.eval.metrics not in ([], ["prototype"]):
        yield "continual.tasks predicts by nearest prototype. Set eval.metrics=prototype."
    if config.continual.tasks and (config.train.steps or config.train.minutes):
        yield "continual.tasks trains each task for train.epochs. Unset train.steps and train.minutes."
    if config.continual.tasks and (config.train.extend or "best" in config.train.keep):
        yield "train.extend and train.keep=best need one task throughout. Unset continual.tasks."


def _method_conflicts(config: Config) -> Iterator[str]:
    method, negatives, bank = config.method, config.negatives, config.uses_bank
    traits, loss, source = config.method_part.traits, config.loss_part, config.data_part.traits
    if config.train.batch_size % config.group_size and "train.batch_size" not in config.undecided:
        yield (
            f"train.batch_size={config.train.batch_size} must be a multiple of model.bn_group={config.group_size}, "
            "the samples that share BatchNorm statistics or a dropout seed. Change either."
        )
    if config.model.freeze_statistics and not (config.model.pretrained or config.model.weights):
        yield "model.freeze_statistics needs statistics to keep. Unset it, or set model.pretrained or model.weights."
    if config.model.whiten and (config.model.pretrained or config.model.weights):
        yield "model.whiten would replace the first layer of the starting weights. Set model.whiten=false."
    if negatives.strategy in ("random", "mined") and not negatives.count:
        yield f"negatives.strategy={negatives.strategy} needs negatives.count."
    if negatives.strategy == "all" and negatives.count:
        yield "negatives.count needs negatives.strategy to be random, mined, batch or given."
    if negatives.skip and negatives.strategy != "mined":
        yield "negatives.skip needs negatives.strategy=mined."
    if negatives.strategy == "given" and not traits.given:
        yield f"negatives.strategy=given needs method.name={_having('method.name', 'given')}."
    if method.loss and not traits.loss:
        yield (
            f"method.name={method.name} has a loss of its own. method.loss is for {_having('method.name', 'loss')}. "
            "Set method.loss=null."
        )
    if config.objective_has("classes") and negatives != type(negatives)():
        yield f"{_setting_with(config, 'classes')} contrasts with classes, not samples. Leave negatives.* unset."
    if config.objective_has("bank") and not bank:
        yield f"{_setting_with(config, 'bank')} takes its prototypes from a bank. Set queue.kind=bank."
    if bank and (traits.stores or config.stored_sides) and not traits.forms:
        yield f"method.name={method.name} has no form for a bank. Set queue.kind=fifo."
    if traits.descriptions and not source.descriptions:
        yield f"method.name={method.name} needs data.name={_having('data.name', 'descriptions')}."
    if method.symmetric and (not (traits.stores or traits.sides) or traits.both_ways or bank):
        yield "method.symmetric is for pairs, and for methods with a key encoder and queue.kind=fifo."
    elif method.symmetric and config.two_views:
        yield f"With no store and no momentum, {method.name} has both views as anchors. Unset method.symmetric."
    if config.objective_has("cosine") and method.similarity == "dot":
        yield f"{_setting_with(config, 'cosine')} is defined on cosines. Set method.similarity=cosine."
    by_similarity = negatives.strategy == "mined" or {negatives.max_similarity, negatives.positive_margin} != {None}
    if config.objective_has("soft") and (by_similarity or bank):
        setting = _setting_with(config, "soft")
        yield f"{setting} needs a key, and negatives that are not chosen by their similarity to the query."
    if loss and method.age_decay != 1 and not loss.traits.decays:
        yield f"{_named(config, loss)} would ignore method.age_decay. Unset it."
    if source.towers > 1 and (bank or traits.one_tower):
        yield f"{config.data.name} data has two towers: use pairs, clip, or moco with queue.kind=fifo."


def _having(setting: str, trait: str) -> str:
    return " or ".join(part.name for part in parts(setting) if getattr(part.traits, trait))


def _named(config: Config, part: Part) -> str:
    """The setting that chose the method or its loss."""
    chosen = part.kind == "method" or config.method.loss
    return f"{SETTING[part.kind]}={part.name}" if chosen else f"method.name={config.method.name}"


def _setting_with(config: Config, trait: str) -> str:
    return _named(config, config.objective_has(trait) or config.method_part)


def _reset(config: Config, key: str) -> str:
    """The value may be a recipe's, which the user has never seen."""
    section, name = key.split(".")
    return f"Set {key}={type(getattr(config, section)).model_fields[name].default}."


def _memory_conflicts(config: Config) -> Iterator[str]:
    queue, refresh, bank = config.queue, config.refresh, config.uses_bank
    if not config.stores_features:
        idle = {
            "refresh.policy": refresh.policy != "none",
            "queue.kind": bank,
            "queue.delay": queue.delay,
            "queue.from_step": queue.from_step,
            "queue.offers": queue.offers != "both",
            "queue.evict": config.eviction_part.foreign,
            "method.age_decay": config.method.age_decay != 1,
        }
        for key in filter(idle.get, idle):
            yield f"{key} acts on stored features, and this run stores none. {_reset(config, key)}"
    if bank and (queue.delay or queue.from_step or queue.init == "random" or queue.offers != "both"):
        yield "queue.from_step, queue.offers, queue.delay and queue.init=random are for queue.kind=fifo."
    if config.eviction_part.foreign and (bank or queue.delay):
        yield f"queue.evict={queue.evict} needs queue.kind=fifo and queue.delay=0."
    if not bank and queue.sample and queue.sample > queue.size and "queue.size" not in config.undecided:
        yield f"queue.sample ({queue.sample}) exceeds queue.size ({queue.size})."
    if config.policy_part.traits.budget and config.refresh_budget < config.group_size:
        yield f"refresh.budget ({refresh.budget}) is less than one group of {config.group_size} (model.bn_group)."


def _metric_conflicts(config: Config) -> Iterator[str]:
    train, loss = config.train, config.loss_part
    if train.per_class and "train.batch_size" in config.undecided:
        yield "train.per_class needs a batch size to divide. Set train.batch_size."
    elif train.per_class and (train.batch_size % train.per_class or train.batch_size == train.per_class):
        yield f"train.per_class={train.per_class} must divide train.batch_size={train.batch_size} into several classes."
    if config.method_part.traits.one_view:
        name = f"method.name={config.method.name}"
        if loss and not (loss.traits.labels and loss.traits.two_views):
            yield f"{name} finds its positives by label. Set method.loss={_having('method.loss', 'two_views')}."
        if config.method.symmetric or config.negatives.fresh:
            yield f"{name} has one view and reads its store as it is. Unset method.symmetric and negatives.fresh."
    if config.queue.offers != "both" and config.stores_features:
        if not config.takes_stored_positives:
            yield "queue.offers is for the losses that take positives from the store: supcon, cpl and contrastive."
        if config.negatives.strategy != "all":
            yield "queue.offers needs negatives.strategy=all."


def _fresh_conflicts(config: Config) -> Iterator[str]:
    traits = config.method_part.traits
    if config.negatives.from_corpus and not config.data_part.traits.prefixes:
        yield f"negatives.from_corpus needs data.name={_having('data.name', 'prefixes')}."
    if not config.negatives.fresh:
        if config.negatives.from_corpus:
            yield "negatives.from_corpus is for mining. Set negatives.fresh=true."
        return
    if config.negatives.from_corpus and "second" not in config.data.shared_columns:
        yield (
            "negatives.from_corpus trains on the passages that held-out questions search. If all splits are meant "
            "to share one collection, set data.shared_columns=second."
        )
    if config.negatives.from_corpus and 1 not in config.stored_sides:
        yield "negatives.from_corpus needs an index of passages: method.name=pairs, with queue.sides=second or both."
    if not traits.stores and not traits.sides:
        yield f"negatives.fresh needs a store to search, and method.name={config.method.name} has none."
    elif config.negatives.strategy != "mined":
        yield "negatives.fresh needs negatives.strategy=mined. For another strategy, set negatives.fresh=false."
    if config.queue.init == "random":
        yield "negatives.fresh encodes stored samples again, and random vectors are none. Set queue.init=empty."
    if config.method.age_decay != 1:
        yield "method.age_decay would be ignored, since fresh negatives have no age. Unset it."


def _side_conflicts(config: Config) -> Iterator[str]:
    method, traits, sides = config.method, config.method_part.traits, config.stored_sides
    if config.queue.sides and not traits.sides:
        yield f"queue.sides is for method.name={_having('method.name', 'sides')}."
    if traits.sides and config.negatives.strategy == "given" and (sides or method.symmetric):
        yield "negatives.strategy=given takes only the data's own negatives. Unset queue.sides and method.symmetric."
    if not sides:
        return
    if method.age_decay != 1 and not config.negatives.fresh:
        yield f"method.name={method.name} would ignore method.age_decay. Unset it."
    if traits.both_ways or method.symmetric:
        return
    if 0 in sides:
        yield "A store of first views is of use only to second views that pick among them. Set method.symmetric=true."
    elif method.momentum and not config.negatives.fresh and config.data_part.traits.towers > 1:
        yield "Nothing would train the second tower, whose keys have no gradient. Set method.symmetric=true."


def label_user(config: Config) -> str:
    """The setting that asks for labels."""
    if config.negatives.mask_same_label:
        return "negatives.mask_same_label"
    if config.train.per_class:
        return "train.per_class"
    if config.eviction_part.traits.labels:
        return f"queue.evict={config.queue.evict}"
    return _setting_with(config, "labels") if config.objective_has("labels") else "continual.tasks"


def unused(config: Config) -> dict[str, Part]:
    """Settings of ours that a foreign part replaces. A recipe's values are dropped, and a user's refused."""
    views, objective = config.views_part, config.loss_part or config.method_part
    found = {
        f"augment.{name}": views for name in type(config.augment).model_fields if name != "views" and views.foreign
    }
    own = config.method_part.foreign and config.method_part.traits.tempered
    return found | ({} if own or objective.traits.tempered else {"method.temperature": objective})


def check(config: Config) -> None:
    kinds = _data_conflicts, _method_conflicts, _memory_conflicts, _metric_conflicts, _fresh_conflicts, _side_conflicts
    conflicts = [conflict for kind in kinds for conflict in kind(config)]
    if conflicts:
        raise MocoError("\n".join(conflicts))


def check_launch(config: Config, processes: int) -> None:
    """What can be refused on this machine before torch is loaded."""
    absent = [part for part in config.foreign_parts if part.target is None]
    if absent:
        raise missing(absent)
    if config.data.root and not Path(config.data.root).exists():
        raise MocoError(f"data.root: {config.data.root} does not exist.")
    if config.eval.probe == "imagenet":
        raise MocoError("eval.probe=imagenet trains for up to 100 epochs. Pass it to `moco eval` after the run.")
    batch, unit = config.train.batch_size, config.model.bn_group or 1
    share = unit * processes
    if batch % share and "train.batch_size" not in config.undecided:
        sizes = [size for size in (batch // share * share, (batch // share + 1) * share) if size]
        counts = [count for count in range(1, batch // unit + 1) if batch // unit % count == 0]
        raise MocoError(
            f"train.batch_size={batch} cannot be divided among {processes} processes in whole groups of {unit}. "
            f"Use a batch of {' or '.join(map(str, sizes))}, or {', '.join(map(str, counts))} processes."
        )
