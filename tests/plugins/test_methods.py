"""A user's method: what the trainer gives it, and what it checks."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import moco
from moco.commands.main import main
from moco.config import plugins
from moco.methods.batch import Batch
from moco.runs.folder import RunFolder
from tests.distributed.launch import torchrun
from tests.helpers import (
    ROOT,
    assert_identical,
    batch_at,
    finish,
    run,
    take_steps,
    trainer,
    untimed,
    uploaded_inputs,
    words,
)
from tests.losses.test_infonce import textbook
from tests.methods.test_methods import keys_of
from tests.methods.test_resume import assert_resumes_exactly
from tests.recording import take_gpu_path
from tests.test_docs import examples

BYOL = "method.name=byol model.head_norm=true"
EXAMPLES = [str(ROOT / f"examples/{name}.py") for name in ("byol", "decoupled", "evict_drifted", "mixing")]


def test_byol_is_its_formula_and_resumes_and_replays(monkeypatch):
    plugins.load(EXAMPLES)
    take_steps(built := trainer(BYOL), 2)
    method, batch = built.learner.method, batch_at(built, 2)
    cosines = (F.cosine_similarity(method.encode(batch, view), keys_of(method, batch, 1 - view)) for view in (0, 1))
    torch.testing.assert_close(method(batch).loss, sum(2 - 2 * cosine.mean() for cosine in cosines))
    assert_resumes_exactly(monkeypatch, BYOL)
    take_gpu_path(monkeypatch.setattr)
    assert run(BYOL, "train.steps=8")["captured"]


@pytest.mark.parametrize("direct", [False, True])
def test_any_method_gets_the_spread_and_the_warning_of_collapse(direct, caplog):
    @moco.register("method", "attract")
    class Attract(moco.Method):
        def forward(self, batch):
            features = self.encoder(batch.views[0], batch.seeds(0)) if direct else self.encode(batch, 0)
            seen.append(float(torch.pdist(features.detach()).square().mean() / 2))
            return moco.Outcome(-features[:, 0].mean())

    seen = []
    summary = run("method.name=attract train.lr=1 train.steps=13 data.size=8 out=run")
    assert RunFolder("run").rows()[0]["spread"] == pytest.approx(seen[0], rel=1e-4)
    assert "collapsed_at_step" in summary and "Features have collapsed" in caplog.text


def test_a_method_of_its_own_can_take_the_store():
    @moco.register("method", "by_hand")
    class ByHand(moco.Method):
        views, key_views = (0,), (1,)

        def __init__(self, encoder, contrast, loss, key_encoder, store):
            super().__init__(encoder, contrast)
            self.loss, self.key_encoder, self.store = loss, key_encoder, store

        def forward(self, batch):
            queries, keys = self.encode(batch, 0), self.key_encoder(batch, 1)
            self.store.negatives(batch, queries, keys)  # a second call refreshes nothing
            return moco.Outcome(self.loss(queries, keys, self.store.negatives(batch, queries, keys)), stored=keys * 1)

        def after_step(self, batch, outcome):
            self.key_encoder.momentum_update()
            self.store.enqueue(batch, outcome.stored)

    ours, theirs = (take_steps(trainer(f"method.name={n} refresh.policy=transport"), 4) for n in ("moco", "by_hand"))
    assert untimed(ours) == untimed(theirs)
    ByHand.after_step = lambda self, batch, outcome: self.key_encoder.momentum_update()
    with pytest.raises(moco.MocoError, match=r"must call `store\.enqueue"):
        take_steps(trainer("method.name=by_hand"), 1)
    ByHand.key_views = ()
    with pytest.raises(moco.MocoError, match="key_views"):
        trainer("method.name=by_hand")


MULTI_CROP = next(example for example in examples("python.md") if "MultiCrop" in example)
CROPS = "augment.views=crops crops.small=2 method.name=multi_crop"


def test_the_documented_multi_crop_is_the_mean_infonce_of_its_views(monkeypatch):
    exec(MULTI_CROP, {})
    take_steps(built := trainer(CROPS, "queue.mask_same_id=false"), 2)
    learner, method = built.learner, built.learner.method
    plan = next(learner.planner.plans(range(2, 3), range(4), method.key_views))
    batch = Batch.assemble(plan, uploaded_inputs(learner, plan), learner.make)
    assert [view.shape[-1] for view in batch.views.values()] == [16, 16, 8, 8]
    assert not batch.views[2].equal(batch.views[3])
    keys, negatives = keys_of(method, batch, 1), method.store.bucket.negatives
    expected = sum(textbook(method.encode(batch, view), keys, negatives, 0.2) for view in (0, 2, 3)) / 3
    torch.testing.assert_close(method(batch).loss, expected)

    assert_resumes_exactly(monkeypatch, CROPS, "method.momentum=1 train.steps=4")
    assert RunFolder("whole").summary()["drift_worst"] < 1e-9
    assert RunFolder("whole").summary()["encodings_per_sample"] == 4
    assert main(["preview", "digits", "views.png", *words(CROPS, "train.steps=1")]) == 0


def test_one_transform_or_a_source_may_give_views_of_several_sizes():
    exec(MULTI_CROP, {})
    moco.register("views", "listed")(lambda: lambda image: [image.resize((side, side)) for side in (12, 10, 6)])

    @moco.register("source", "waves")
    class Waves(moco.Source):
        size, view_count, fingerprint, inputs = 64, 3, "waves", [{"kind": "series", "channels": 1, "window": 32}]

        def __init__(self): ...

        def views(self, ids, seeds):
            return [(torch.tensor(ids)[:, None, None] * torch.arange(16 if v > 1 else 32)).sin() for v in seeds]

    for case, sides in (("augment.views=listed", [12, 6]), ("data.name=waves model.backbone=convnet1d", [32, 16])):
        built, seen = trainer(case, "method.name=multi_crop"), []
        take_steps(built, 3)
        built.learner.method.encoder.register_forward_pre_hook(lambda _, given, s=seen: s.append(given[0].shape[-1]))
        take_steps(built, 1, start=3)
        assert seen == sides


def test_views_that_do_not_suit_the_method_or_the_backbone_are_refused():
    exec(MULTI_CROP, {})
    moco.register("method", "greedy")(type("Greedy", (moco.Method,), {"views": (0, 1, 2)}))
    moco.register("views", "unequal")(lambda size: [lambda image, s=s: image.resize((s, s)) for s in (size, 8)])
    moco.register("backbone", "flat")(lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 8)))
    for case, message in {
        "augment.views=crops": "makes 6 views, and the method moco would ignore view 2",
        "augment.views=crops crops.small=1 method.name=pairs": "would ignore view 2",
        "method.name=greedy": "only 2 are made",
        "augment.views=unequal method.symmetric=true": "must have one size",
        f"{CROPS} model.backbone=flat": "views of 8 × 8, which flat cannot read",
    }.items():
        with pytest.raises(moco.MocoError, match=message):
            trainer(case)


PARTS = """
import torch, moco

class Uniform(moco.Method):
    def __init__(self, encoder, contrast, *, gathers: bool = True, shares_centre: bool = True):
        super().__init__(encoder, contrast)
        self.gathers, self.shares_centre = gathers, shares_centre
        self.register_buffer("centre", torch.zeros(encoder.dim))

    def forward(self, batch):
        own = self.encode(batch, 0)
        return moco.Outcome((own @ (moco.gather(own) if self.gathers else own).T).logsumexp(1).mean(), stored=own)

    def after_step(self, batch, outcome):
        features = outcome.stored.detach()
        self.centre.lerp_((moco.gather(features) if self.shares_centre else features).mean(0), 0.1)

moco.register("method", "uniform")(Uniform)
moco.register("method", "quick", capturable=True)(Uniform)
moco.register("method", "meant", per_process=True)(Uniform)
moco.register("loss", "local")(lambda q, k, c: (q @ k.T).logsumexp(1) * c.allowed.any(1))
"""
SAME = {
    "uniform": "method.name=uniform",
    "byol": BYOL,
    "crops": f"{CROPS} data.size=16 train.steps=3",
    "decoupled": "method.loss=decoupled decoupled.sigma=0.5 refresh.policy=transport",
    "drifted": "queue.evict=drifted method.momentum=0.5",
}
ACCEPTED = {
    "meant": "method.name=meant meant.gathers=false",
    "random": "method.loss=mixing",
    "half": f"{BYOL} train.precision=bf16",
    "one_group": f"{BYOL} train.precision=bf16 model.bn_group=null",
}
REFUSED = {
    "method.name=uniform uniform.gathers=false": "the method uniform depends on the number of processes: its loss is",
    "method.name=quick quick.gathers=false train.precision=bf16": "moco.gather",
    "method.name=uniform uniform.shares_centre=false": "its buffer `centre` differs",
    "method.loss=local": "the loss local depends on the number of processes",
}


def test_two_processes_run_the_same_experiment_or_say_why_not():
    Path("parts.py").write_text(PARTS + MULTI_CROP)
    cases = SAME | ACCEPTED | {f"refused{index}": case for index, case in enumerate(REFUSED)}
    layers = {name: ["train.lr=0.003 train.steps=4 data.size=8", case] for name, case in cases.items()}
    Path("plan.json").write_text(json.dumps(layers))
    finish(torchrun(2, "-m", "tests.distributed.worker", "plan.json", "parts.py", *EXAMPLES))
    for index, message in enumerate(REFUSED.values()):
        assert message in Path(f"refused{index}.error").read_text()
    assert all(RunFolder(name).finished for name in ACCEPTED)
    plugins.load(["parts.py", *EXAMPLES])
    for name in SAME:
        run(*layers[name], f"out={name}-alone")
        for alone, shared in zip(RunFolder(f"{name}-alone").rows(), RunFolder(name).rows(), strict=True):
            assert shared["loss"] == pytest.approx(alone["loss"], rel=2e-4, abs=2e-5), name
            assert shared.get("refresh_samples") == alone.get("refresh_samples")
        assert_identical(*(untimed(torch.load(f"{name}.rank{rank}.pt")) for rank in (0, 1)))


def register_two_keys(updates=True, stored=lambda keys: keys[1]):
    @moco.register("method", "two_keys")
    class TwoKeys(moco.Method):
        key_views = (0, 1)

        def __init__(self, encoder, contrast, loss, key_encoder, store):
            super().__init__(encoder, contrast)
            self.loss, self.key_encoder, self.store = loss, key_encoder, store

        def forward(self, batch):
            queries, keys = self.encode(batch, 0), {view: self.key_encoder(batch, view) for view in (0, 1)}
            negatives = self.store.negatives(batch, queries, keys[1])
            return moco.Outcome(sum(self.loss(queries, own, negatives) for own in keys.values()) / 2, stored=keys)

        def after_step(self, batch, outcome):
            if updates:
                self.key_encoder.momentum_update()
            self.store.enqueue(batch, stored(outcome.stored))


def test_a_key_encoder_that_is_never_updated_is_refused_unless_it_has_no_momentum():
    register_two_keys(updates=False)
    with pytest.raises(moco.MocoError, match=r"momentum_update.*method\.momentum=0"):
        take_steps(trainer("method.name=two_keys"), 1)
    assert take_steps(trainer("method.name=two_keys method.momentum=0"), 2)[1]["loss"] > 0


@pytest.mark.parametrize("stored", [lambda keys: keys[0], lambda keys: keys], ids=["the other view", "both views"])
def test_a_queue_takes_only_the_view_that_it_encodes_again(stored):
    register_two_keys(stored=stored)
    with pytest.raises(moco.MocoError, match="view 1 alone"):
        take_steps(trainer("method.name=two_keys"), 1)


def test_a_mean_of_losses_is_not_logged_beside_the_sum_of_their_chance_levels():
    register_two_keys()
    row = take_steps(trainer("method.name=two_keys"), 2)[1]
    assert row["negatives"] > 0 and "chance" not in row


def test_a_method_without_negatives_refuses_their_settings():
    @moco.register("method", "aligned")
    class Aligned(moco.Method):
        def forward(self, batch):
            return moco.Outcome((self.encode(batch, 0) - self.encode(batch, 1)).square().mean())

    with pytest.raises(moco.MocoError, match="would be ignored"):
        take_steps(trainer("method.name=aligned negatives.mask_same_label=true"), 1)
