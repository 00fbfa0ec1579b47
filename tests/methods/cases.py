"""Every method and store, for the tests that must hold for all of them."""

METHODS = {
    "moco": "",
    "published": "queue.init=random queue.mask_same_id=false model.head=linear method.symmetric=true",
    "controls": "queue.delay=1 queue.sample=40 method.age_decay=0.9 method.similarity=dot",
    "mined": "negatives.strategy=mined negatives.count=9 negatives.skip=1 negatives.mask_same_label=true",
    "random": "negatives.strategy=random negatives.count=9 negatives.max_similarity=0.99 queue.from_step=2",
    "batch": "negatives.strategy=batch",
    "bank": "queue.kind=bank queue.sample=64 refresh.policy=oldest",
    "simclr": "method.name=simclr train.optimizer=lars",
    "moco_v3": "method.name=moco_v3 model.head_norm=true model.bn_group=null",
    "supcon": "method.name=supcon negatives.strategy=batch method.momentum=0",
    "supcon_keys": "method.name=supcon negatives.strategy=batch method.symmetric=true",
    "supcon_queue": "method.name=supcon",
    "cpl": "method.name=cpl queue.kind=bank queue.sample=12 refresh.policy=transport",
    "conpl": "method.name=conpl queue.kind=bank",
    "fast": "method.loss=sce train.optimizer=muon augment.strength=1,0 augment.grow_from=0.75",
    "periodic": "refresh.policy=transport refresh.every=2 refresh.budget=48 method.momentum=0.5",
    "pairs": "method.name=pairs",
    "clip": "method.name=clip",
    "pairs_store": "method.name=pairs queue.sides=second method.momentum=0 refresh.policy=transport",
    "clip_stores": "method.name=clip queue.sides=both negatives.strategy=random negatives.count=40 queue.from_step=2",
    "xbm": "method.name=xbm method.momentum=0 train.per_class=4 queue.from_step=2 augment.degrees=20 augment.zoom=0.1",
    "xbm_momentum": "method.name=xbm method.loss=supcon queue.offers=positives refresh.policy=transport",
    "proxy": "method.name=proxy model.backbone=convnet16_flat model.head=none",
    "continual": "method.name=cpl queue.kind=bank continual.tasks=3 train.steps=null train.epochs=2 "
    "eval.metrics=prototype",
}
POLICIES = {
    name: f"refresh.policy={name} method.momentum={momentum}"
    for name, momentum in (("oldest", 0.9), ("hardest", 0.9), ("full", 0.9), ("moments", 0), ("transport", 0))
}
MINING = "negatives.strategy=mined negatives.fresh=true negatives.count=2"
FRESH = {
    "fresh_moco": f"{MINING} negatives.skip=1 method.symmetric=true queue.delay=1 queue.sample=40",
    "fresh_bank": f"{MINING} queue.kind=bank refresh.policy=oldest negatives.min_effect=0.5",
    "fresh_pairs": f"{MINING} method.name=pairs method.symmetric=true queue.sides=both method.momentum=0 "
    "queue.from_step=2",
}
CASES = METHODS | POLICIES | FRESH
