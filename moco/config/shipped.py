"""Our own parts. They are named by where they are, so that reading the settings imports none of them."""

from typing import Any

from moco.config.registry import Kind, register


def _ship(kind: Kind, name: str, target: str, **traits: Any) -> None:
    register(kind, name, **{"capturable": True} | traits)(f"moco.{target}")


_ship("source", "digits", "data.sources.images:open_digits", input="image", grey=True, root="refused")
_ship("source", "fashion-mnist", "data.sources.images:open_fashion", input="image", grey=True)
_ship("source", "cifar10", "data.sources.images:open_cifar", input="image")
_ship("source", "cifar100", "data.sources.images:open_cifar", input="image")
_ship("source", "folder", "data.sources.images:open_folder", input="image", root="needed")
for _name, _class in (("sentences", "Sentences"), ("sentence-pairs", "SentencePairs")):
    _ship("source", _name, f"data.sources.text:{_class}", input="text", root="needed", tasks=["similarity"])
_ship(
    "source",
    "questions",
    "data.sources.text:Questions",
    input="text",
    root="needed",
    tasks=["retrieval"],
    prefixes=True,
)
_ship("source", "relations", "data.sources.text:Relations", input="text", root="needed", descriptions=True)
_ship(
    "source",
    "captions",
    "data.sources.captions:Captions",
    input="image",
    root="needed",
    towers=2,
    tasks=["retrieval", "prompts"],
)
_ship("source", "series", "data.sources.series:Series", input="series", root="needed")
_ship(
    "source",
    "interactions",
    "data.sources.interactions:Interactions",
    input="id",
    root="needed",
    towers=2,
    tasks=["retrieval"],
)

_ship("views", "standard", "data.views.augment:Augmenter")

_ship("backbone", "convnet16", "models.backbones:convnet16", input="image", channels_last=True)
_ship("backbone", "convnet16_flat", "models.backbones:convnet16_flat", input="image", channels_last=True)
_ship("backbone", "convnet1d", "models.backbones:convnet1d", input="series")
_ship("backbone", "embedding", "models.backbones:embedding", input="id")
for _name in ("small", "base", "conv_small", "conv_base"):
    _ship("backbone", f"moco_v3_vit_{_name}", "models.vit:moco_v3_vit", input="image", channels_last=True)

_ship("loss", "info_nce", "losses.infonce:moco_loss", whole=True, decays=True)
_ship("loss", "sce", "losses.infonce:sce", whole=True, soft=True)
_ship("loss", "supcon", "losses.adapters:supcon", whole=True, decays=True, labels=True, two_views=True)
_ship("loss", "cpl", "losses.adapters:cpl", whole=True, decays=True, labels=True, two_views=True, cosine=True)
_ship(
    "loss",
    "contrastive",
    "losses.adapters:contrastive",
    whole=True,
    labels=True,
    two_views=True,
    cosine=True,
    tempered=False,
)
_ship("loss", "conpl", "losses.adapters:conpl", whole=True, labels=True, classes=True, bank=True)

for _name, _loss in (("moco", "info_nce"), ("supcon", "supcon"), ("cpl", "cpl"), ("conpl", "conpl")):
    _ship("method", _name, "methods.moco:MoCo", loss=_loss, stores=True, forms=True)
_ship(
    "method", "xbm", "methods.metric:CrossBatchMemory", loss="contrastive", stores=True, one_view=True, one_tower=True
)
_ship("method", "proxy", "methods.metric:ClassVectors", labels=True, classes=True, cosine=True, one_tower=True)
_ship("method", "simclr", "methods.in_batch:SimCLR", one_tower=True)
_ship("method", "moco_v3", "methods.moco_v3:MoCoV3", one_tower=True, predictor=True, probe="moco_v3")
_ship("method", "pairs", "methods.pairs:Pairs", given=True, sides=True)
_ship("method", "clip", "methods.pairs:Clip", sides=True, both_ways=True)
_ship(
    "method",
    "descriptions",
    "methods.in_batch:Descriptions",
    labels=True,
    classes=True,
    descriptions=True,
    capturable=False,
)

_ship("eviction", "oldest", "memory.eviction:oldest")

_ship("policy", "none", "memory.policies:no_policy")
_ship("policy", "oldest", "memory.policies:Oldest", budget=256)
_ship("policy", "hardest", "memory.policies:Hardest", budget=256)
_ship("policy", "full", "memory.policies:Full")
_ship("policy", "moments", "memory.policies:Moments")
_ship("policy", "transport", "memory.policies:Transport", budget=64)

for _name in ("knn", "linear", "prototype"):
    _ship("metric", _name, f"evaluation.metrics:{_name}", score=_name)
for _name, _score in (("retrieval", "map_at_r"), ("clustering", "nmi"), ("geometry", None), ("few_labels", None)):
    _ship("metric", _name, f"evaluation.metrics:{_name}", score=_score)
_ship("metric", "finetune", "evaluation.metrics:finetune", score="finetune", input="image", slow=True)
for _name, _task in (("spearman", "similarity"), ("recall_at_10", "retrieval"), ("zero_shot", "prompts")):
    _ship("metric", _name, f"evaluation.metrics:{_name}", tasks=[_task], score=_name)
