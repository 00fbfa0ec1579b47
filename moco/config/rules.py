"""Settings that are each in range but cannot go together."""

from collections.abc import Iterator
from pathlib import Path

from moco.config.schema import Config
from moco.errors import MocoError

PUBLIC_IMAGES = ("digits", "fashion-mnist", "cifar10", "cifar100")
TWO_TOWERS = ("captions", "interactions")
CLASS_METRICS = ("knn", "linear", "prototype", "retrieval", "clustering", "geometry")
_OTHER_METRICS = {
    "sentences": ("spearman",),
    "sentence-pairs": ("spearman",),
    "captions": ("recall_at_10", "zero_shot"),
    "interactions": ("recall_at_10",),
}


def metrics_for(config: Config) -> tuple[str, ...]:
    """The values of eval.metrics that this kind of data allows."""
    return _OTHER_METRICS.get(config.data.name, CLASS_METRICS)


def _data_conflicts(config: Config) -> Iterator[str]:
    data = config.data
    if data.name == "digits" and data.root:
        yield "data.root would be ignored, since data.name is digits. For your own images use the folder recipe."
    if data.name not in PUBLIC_IMAGES and not data.root:
        yield f"data.name={data.name} needs data.root, the path of your data."
    if (data.mean is None) != (data.std is None):
        yield "Set data.mean and data.std together."
    if data.range is not None and not (len(data.range) == 2 and data.range[0] < data.range[1]):
        yield "data.range is black and then white, such as 0,4095."
    for metric in config.eval.metrics:
        if metric not in metrics_for(config):
            yield f"eval.metrics: {data.name} data has no {metric}. Choose from {', '.join(metrics_for(config))}."
    if config.eval.probe == "imagenet" and data.name not in (*PUBLIC_IMAGES, "folder"):
        yield "eval.probe=imagenet is for images."
    if (config.uses_labels or config.continual.tasks) and data.name in _OTHER_METRICS:
        yield f"{label_user(config)} needs labels, and {data.name} data has none."
    if config.continual.tasks and config.eval.metrics not in ([], ["prototype"]):
        yield "continual.tasks predicts by nearest prototype. Set eval.metrics=prototype."
    if config.continual.tasks and config.train.steps:
        yield "continual.tasks trains each task for train.epochs. Unset train.steps."


def _method_conflicts(config: Config) -> Iterator[str]:
    method, queue, negatives = config.method, config.queue, config.negatives
    bank = queue.kind == "bank"
    if config.train.batch_size % config.group_size:
        yield f"train.batch_size={config.train.batch_size} must be a multiple of model.bn_group={config.group_size}."
    if negatives.strategy in ("random", "mined") and not negatives.count:
        yield f"negatives.strategy={negatives.strategy} needs negatives.count."
    if negatives.strategy == "all" and negatives.count:
        yield "negatives.count needs negatives.strategy to be random, mined, batch or given."
    if negatives.skip and negatives.strategy != "mined":
        yield "negatives.skip needs negatives.strategy=mined."
    if negatives.strategy == "given" and method.name != "pairs":
        yield "negatives.strategy=given needs method.name=pairs."
    if method.name in ("conpl", "descriptions") and negatives != type(negatives)():
        yield f"method.name={method.name} contrasts with classes, not samples. Leave negatives.* unset."
    if method.name == "conpl" and not bank:
        yield "method.name=conpl takes its prototypes from a bank. Set queue.kind=bank."
    if method.name == "descriptions" and config.data.name != "relations":
        yield "method.name=descriptions needs data.name=relations, which has class descriptions."
    if method.symmetric and (method.name not in ("moco", "supcon", "cpl") or bank):
        yield "method.symmetric is for moco, supcon and cpl with queue.kind=fifo."
    elif method.symmetric and config.two_views:
        yield f"With no store and no momentum, {method.name} has both views as anchors. Unset method.symmetric."
    if method.name == "cpl" and method.similarity == "dot":
        yield "method.name=cpl is defined on cosines. Set method.similarity=cosine."
    if config.data.name in TWO_TOWERS and (bank or method.name in ("simclr", "moco_v3")):
        yield f"{config.data.name} data has two towers: use pairs, clip, or moco with queue.kind=fifo."


def _memory_conflicts(config: Config) -> Iterator[str]:
    queue, refresh = config.queue, config.refresh
    if not config.stores_features:
        idle = {
            "refresh.policy": refresh.policy != "none",
            "queue.kind": queue.kind == "bank",
            "queue.delay": queue.delay,
            "method.age_decay": config.method.age_decay != 1,
        }
        for key in filter(idle.get, idle):
            yield f"{key} acts on stored features, and this method with these negatives stores none."
    if queue.kind == "bank" and (queue.delay or queue.init == "random"):
        yield "queue.delay and queue.init=random are for queue.kind=fifo."
    if queue.kind == "fifo" and queue.sample and queue.sample > queue.size:
        yield f"queue.sample ({queue.sample}) exceeds queue.size ({queue.size})."
    if refresh.policy in ("oldest", "hardest", "transport") and refresh.budget < config.group_size:
        yield f"refresh.budget ({refresh.budget}) is less than one group of {config.group_size} (model.bn_group)."


def label_user(config: Config) -> str:
    """The setting that asks for labels."""
    if config.negatives.mask_same_label:
        return "negatives.mask_same_label"
    return f"method.name={config.method.name}" if config.uses_labels else "continual.tasks"


def check(config: Config) -> None:
    if conflicts := [*_data_conflicts(config), *_method_conflicts(config), *_memory_conflicts(config)]:
        raise MocoError("\n".join(conflicts))


def check_launch(config: Config, processes: int) -> None:
    """What can be refused on this machine before torch is loaded."""
    if config.data.root and not Path(config.data.root).exists():
        raise MocoError(f"data.root: {config.data.root} does not exist.")
    if config.eval.probe == "imagenet":
        raise MocoError("eval.probe=imagenet trains for up to 100 epochs. Pass it to `moco eval` after the run.")
    batch, unit = config.train.batch_size, config.model.bn_group or 1
    share = unit * processes
    if batch % share:
        sizes = [size for size in (batch // share * share, (batch // share + 1) * share) if size]
        counts = [count for count in range(1, batch // unit + 1) if batch // unit % count == 0]
        raise MocoError(
            f"train.batch_size={batch} cannot be divided among {processes} processes in whole groups of {unit}. "
            f"Use a batch of {' or '.join(map(str, sizes))}, or {', '.join(map(str, counts))} processes."
        )
