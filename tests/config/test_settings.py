from pathlib import Path

import pytest

from moco.config import recipes
from moco.config.identity import differences
from moco.config.parse import FIELDS, from_words, settings_of
from moco.config.rules import check_launch
from moco.errors import MocoError
from tests.helpers import finish, refused, start


def load(text, recipe=None):
    return recipes.load(recipe, from_words(text.split()))


def from_file(content):
    Path("mine.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return recipes.load("mine.yaml", {})


@pytest.mark.parametrize("name", recipes.names())
def test_every_shipped_recipe_is_valid(name):
    config = load("" if name == "digits" else "data.root=.", name)
    check_launch(config, 1)
    assert Path(config.out).name.startswith(f"{name}-")


def test_published_recipes_pin_the_published_choices():
    for name in ("cifar10", "imagenet_v1", "imagenet_v2"):
        queue = load("data.root=.", name).queue
        assert (queue.init, queue.mask_same_id) == ("random", False)
    assert load("", "cifar10").eval.layer == "head" and not load("data.root=.", "folder_plain").model.small_stem


def test_values_are_read_by_their_fields_type():
    config = from_file("seed: 010\ntrain: {lr: 1e-4, steps: 1.0e4}\nwandb: {project: no}\nqueue.mask_same_id: off")
    assert (config.seed, config.train.lr, config.train.steps) == (10, 1e-4, 10_000)
    assert (config.wandb.project, config.queue.mask_same_id) == ("no", False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_builds_on_a_recipe(encoding):
    config = from_file("Recipe: fashion\r\n\r\nRefresh:\r\n  Policy: Transport\r\n".encode(encoding))
    assert (config.data.name, config.refresh.policy) == ("fashion-mnist", "transport")


def test_the_spelling_of_wandb_agents():
    agent = "--recipe=fashion --queue_size=512 --method.symmetric=False --queue_sample=None --refresh_policy=None"
    config = recipes.load(
        None, from_words([*agent.split(), "--eval_metrics=['knn', 'linear']", "--variant=seed=3 queue.delay=2"])
    )
    assert (config.data.name, config.queue.size, config.queue.sample, config.seed) == ("fashion-mnist", 512, None, 3)
    assert (config.method.symmetric, config.refresh.policy, config.eval.metrics) == (False, "none", ["knn", "linear"])


def test_an_agents_nested_parameters_are_the_flat_ones():
    nested = {
        "queue": {"size": 256, "sample": None, "mask_same_id": False},
        "train": {"lr": 1e-05},
        "eval": {"metrics": ["knn", "linear"]},
        "wandb": {"group": "it's\\{a}"},
    }
    flat = "queue.size=256 queue.mask_same_id=no train.lr=1e-5 eval.metrics=[knn,linear] wandb.group=it's\\{a}"
    assert recipes.load(None, from_words(f"--{name}={value}" for name, value in nested.items())) == load(flat)
    assert load("wandb.group={a}").wandb.group == "{a}"


def test_aliases_serve_until_what_they_stand_for_is_too_large():
    assert from_file("queue: {size: &k 64, sample: *k}").queue.sample == 64
    doubling = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(20))
    long_text = f"seed: [&a {'x' * 2000}{', *a' * 2000}]"
    for content in (doubling, long_text, "seed: &a [*a]"):
        with pytest.raises(MocoError, match=r"mine.yaml, line \d+: with \*a\d* written out it is over 1 MB"):
            from_file(content)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("queue.sise=1", "queue.sise is not a setting. Did you mean queue.size?"),
        ("lr=1", "Did you mean train.lr?"),
        ("queue=1", "is a section"),
        ("queue={'sise':1}", "Did you mean queue.size?"),
        ("queue={'size':1} queue.size=2", "queue.size is set twice"),
        ("queue={'size':1,'size':2}", "queue.size is set twice"),
        ("queue={'size':exit()}", "is not a Python dict. Write queue.NAME=VALUE"),
        ("queue={'size'}", "is not a Python dict"),
        ("queue={", "is not a Python dict"),
        ("seed=1 seed=2", "seed is set twice"),
        ("seed=1 fashion", "Expected key=value"),
        ("fashon", "Did you mean fashion?"),
        ("queue.size=0", "queue.size=0"),
        ("queue.size=1e12", "queue.size="),
        ("method.temperature=0", "method.temperature=0"),
        ("train.lr=nan", "train.lr=nan"),
        ("train.batch_size=100", "multiple of model.bn_group"),
        ("data.root=.", "data.root would be ignored"),
        ("folder", "needs data.root"),
        ("folder data.root=nowhere", "nowhere does not exist"),
        ("queue.sample=999", "exceeds queue.size"),
        ("refresh.policy=oldest refresh.budget=8", "less than one group"),
        ("method.name=simclr refresh.policy=full", "stores none"),
        ("negatives.strategy=mined", "needs negatives.count"),
        ("simcse data.root=. method.name=supcon", "method.name=supcon needs labels"),
        ("eval.metrics=spearman", "has no spearman"),
        ("wandb.project=a/b", "wandb.project"),
        (f"wandb.tags={'t' * 70}", "wandb.tags"),
    ],
)
def test_bad_settings_are_refused_by_name_before_any_work(capsys, text, message):
    assert message in refused(capsys, "train", *text.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("queue:\n  size: 1\n  size: 2", "line 3: size is set twice"),
        ("queue: {size: 1}\nqueue.size: 2", "queue.size is set twice"),
        ("queue: {sise: 1}", "mine.yaml: queue.sise"),
        ("- a", "setting: value"),
        ("a: [", "mine.yaml, line"),
        ("recipe: mine.yaml", "circle"),
        ("seed: !!python/object/apply:os.getpid []", "seed="),
        (b"seed: \xe9", "UTF-8"),
        ("#" * 2**21, "over 1 MB"),
    ],
    ids=range(9),
)
def test_bad_files_are_refused(content, message):
    with pytest.raises(MocoError, match=message):
        from_file(content)


def test_only_settings_that_shape_the_result_tell_experiments_apart():
    base, incidental = load(""), load("train.device=cpu data.workers=3 train.log_every=1 wandb.mode=offline")
    assert base.out == incidental.out != load("seed=1").out and differences(base, incidental) == []
    assert differences(base, load("seed=1")) == ["seed (0 there, 1 here)"]
    assert settings_of(load("", "digits")).keys() == FIELDS.keys()


def test_a_batch_that_cannot_be_divided_is_refused_with_sizes_that_work():
    with pytest.raises(MocoError, match="batch of 96 or 192, or 1, 2, 4 processes"):
        check_launch(load(""), 3)


def test_help_and_a_refused_setting_import_no_torch():
    script = "import sys; from moco.commands.main import main; "
    script += "main(['--help']); main(['train', 'a=1']); main(['sweep', 'a=1,2'])"
    output = finish(start("-c", script + "; print('torch' in sys.modules)"))
    assert "usage: moco" in output and output.strip().endswith("False")
