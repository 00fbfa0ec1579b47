"""Every setting. Defaults are the digits demo; the text under a field is its entry in docs/settings.md."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from moco.config.registry import Part, find, require

Count = Annotated[int, Field(ge=1, le=2**31)]
Whole = Annotated[int, Field(ge=0, le=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Data(Section):
    name: str = "digits"
    """The source of samples."""
    root: str | None = None
    """The folder or file to read. Unset, Fashion-MNIST and CIFAR are downloaded."""
    limit: Count | None = None
    """Train on this many samples, a fixed draw. Held-out data stays whole."""
    held_out: Literal["test", "validation"] = "test"
    """What to evaluate on. Tune on `validation`: the data's own split, or else a tenth taken out of training."""
    train_names: list[str] = ["train", "training"]
    """What the training split is called: a folder, a word of a table's name, or a value in its split column."""
    validation_names: list[str] = ["val", "valid", "validation", "dev"]
    """What the validation split is called."""
    test_names: list[str] = ["test", "testing"]
    """What the test split is called."""
    test_classes: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Where the data names no split, hold out this share of its classes for testing: the last by name."""
    split_by: Literal["auto", "column", "name"] = "auto"
    """What alone gives the split, where a split column and the names of files disagree. `auto`: refused there."""
    files: list[str] | None = None
    """Patterns of the files to read below `root`, such as `en/*`. Unset: all, if they look like one data set."""
    shared_columns: list[Literal["text", "second", "negative", "image", "caption"]] = []
    """Columns whose content is meant to recur across splits, such as captions that are class names."""
    suffixes: list[str] | None = None
    """Endings of the images, containers or recordings to read from a folder. Unset: all that are known."""
    band_axis: Literal["first", "last"] | None = None
    """Where an array of many images has its bands. Unset: as its shape tells, and refused where in doubt."""
    rgb: bool = False
    """Repeat grey images into three bands, even where no starting weights ask for that."""
    size: Annotated[int, Field(ge=8, le=2048)] | None = None
    """Side of an image view in pixels. Unset: the images' own, at most 224 (digits: 16)."""
    stream: bool | None = None
    """Read an image folder from disk at each step. Unset: yes, unless its images are small and alike."""
    cache: Literal["auto", "memory", "disk", "none"] = "auto"
    """Where streamed training images are kept once decoded; `auto` goes by their size. The views are the same."""
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """Threads that decode images, in each process. Unset: its share of the cores, at most 16."""
    bad_files: Literal["stop", "skip"] = "stop"
    """`skip` decodes every image at the start, and names and leaves out those that fail."""
    mean: list[float] | None = None
    """Mean of each channel, on a 0 to 1 scale. Unset: the starting weights', or the data's; ImageNet's for RGB."""
    std: list[Positive] | None = None
    """Standard deviation of each channel."""
    range: list[float] | None = None
    """Black and white in images of more than 8 bits. Unset: the extremes of the training images."""
    centre_crop: Annotated[float, Field(ge=0.1, le=1)] | None = None
    """Share of the short side that is evaluated. Unset: the starting weights', or 0.875 above 96 pixels, or 1."""
    squash: bool | None = None
    """Evaluate that share of both sides, made square. Unset: as the starting weights ask, or else no."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    """How images are resized. Unset: the starting weights', or bilinear."""
    max_tokens: Annotated[int, Field(ge=8, le=8192)] = 64
    """Longer texts are cut to this many tokens."""
    prompted: bool = False
    """The texts already hold the prompts that a sentence-transformers model asks for."""
    query_prefix: str | None = None
    """Put before each question, such as `"query: "`. Unset: what the weights declare or were trained with."""
    passage_prefix: str | None = None
    """The same for each passage."""
    corpus: str | None = None
    """A file of more passages for held-out questions to search."""
    min_score: float | None = None
    """Train only on pairs or ratings that score at least this. It also says which judged passages are right."""
    prompt: str = "{}"
    """For zero-shot classification: a caption, with `{}` for the class."""
    window: Annotated[int, Field(ge=16)] = 256
    """Samples in one window of a series."""
    channels: list[str] | None = None
    """The columns of a recording to read, by name or by number from 1. Unset: all but times and labels."""
    numbered_header: bool | None = None
    """Whether a recording's first row is a header if it is 0, 1, 2 and so on. Unset: refused where in doubt."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of recordings and interactions, where `1.643` or `1,643` is in doubt. Unset: refused there."""
    empty_rows: Literal["stop", "skip"] = "stop"
    """`skip` joins the readings around an empty row of a recording, which may be a missing instant."""
    ids: Literal["numbers", "text"] = "numbers"
    """As `numbers`, `1.0` and `1` are the same user, item or relation label. As `text` they are two."""


class Columns(Section):
    text: str = "text"
    """A sentence, or the first of a pair."""
    second: str = "second"
    """The second sentence of a pair."""
    negative: str = "negative"
    """A hard negative for a pair (optional)."""
    score: str = "score"
    """How similar a pair is (optional in training files)."""
    head: str = "head"
    """The first entity of a relation, as written in the text."""
    tail: str = "tail"
    """The second entity."""
    label: str = "label"
    """A class. In tar shards an ending, by default `cls`; in arrays a name, by default `labels`."""
    name: str = "name"
    """A class's readable name, in the labels file (optional)."""
    description: str = "description"
    """What a class means, in the labels file."""
    image: str = "image"
    """An image's bytes, or its path from the table's folder. In tar shards an ending; in `.npz`, for `images`."""
    caption: str = "caption"
    """Its caption."""
    split: str = "split"
    """`train`, `val` or `test`, where one table holds all splits (optional)."""
    user: str = "userId"
    """Who chose an item."""
    item: str = "movieId"
    """The item chosen."""
    rating: str = "rating"
    """Its rating (used only with `data.min_score`)."""
    time: str = "timestamp"
    """When, as a number or an ISO 8601 date."""
    order: list[str] | None = None
    """The columns of a table that has no header, such as `id,text,label`. Unset: scored sentence pairs alone."""


class Augment(Section):
    views: str = "standard"
    """What makes the views of an image. Any other than `standard` replaces the settings below."""
    crop: Annotated[float, Field(gt=0, le=1)] = 0.6
    """Smallest share of the area that a random resized crop keeps."""
    aspect: list[Annotated[float, Field(ge=0.05, le=20)]] | None = Field(default=None, min_length=2, max_length=2)
    """Least and greatest width over height of a crop, such as `0.5,2`. Unset: 3/4 to 4/3."""
    flip: Share = 0.0
    """Chance of a horizontal flip."""
    flip_vertical: Share = 0.0
    """Chance of a vertical flip."""
    turn: Share = 0.0
    """Chance of a turn by 0, 1, 2 or 3 quarters, each as likely. With 1, no side is up."""
    degrees: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Largest angle of a rotation. With the next three it makes one affine warp, after the crop."""
    translate: Share = 0.0
    """Largest shift along each axis, as a share of the side. What comes into view repeats the edge."""
    zoom: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    """The image is scaled by a factor within this of 1."""
    shear: Annotated[float, Field(ge=0, le=60)] = 0.0
    """Largest horizontal shear, in degrees."""
    jitter: Share = 1.0
    """Chance of colour jitter: the next four, in random order."""
    brightness: Amount = 0.4
    """Jitter strength."""
    contrast: Amount = 0.4
    """Jitter strength."""
    saturation: Amount = 0.0
    """Jitter strength."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Largest hue shift, in turns."""
    grey: Share = 0.0
    """Chance of conversion to grey."""
    grey_first: bool = False
    """Grey before jitter, as in MoCo v1."""
    blur: Share = 0.0
    """Chance of Gaussian blur, with σ from 0.1 to 2."""
    blur_second: Share | None = None
    """The same for the second view, where it differs."""
    solarise: Share = 0.0
    """Chance that the second view is solarised."""
    strength: list[Share] = Field(default=[1.0, 1.0], min_length=2, max_length=2)
    """Multiplies each view's chances of jitter, grey, blur and solarising. `1,0`: keys are only cropped and flipped."""
    grow_from: Annotated[float, Field(ge=0.25, le=1)] = 1.0
    """Queries have this share of the side for a third of the run, are halfway for the next, and then whole."""
    shift: Share = 0.5
    """Series: largest time shift, as a share of the window."""
    mask: Share = 0.2
    """Series: longest stretch set to zero, as a share of the window."""
    noise: Amount = 0.1
    """Series: Gaussian noise, in standard deviations of the training data."""


class Model(Section):
    backbone: str = "convnet16"
    """Images: `convnet16*`, `moco_v3_vit_*`, a timm or Hugging Face name. Text: the last. `convnet1d`. `embedding`."""
    text_backbone: str = "distilbert/distilbert-base-uncased"
    """The text tower beside an image backbone. Always starts from its published weights."""
    pretrained: bool = False
    """Start `backbone` from its published weights."""
    weights: str | None = None
    """Warm start from a run, an export or an official MoCo checkpoint."""
    small_stem: bool = False
    """Give a ResNet a 3×3 stride-1 first convolution and no max-pool."""
    whiten: bool = False
    """Set the first convolution to the principal components of the training images' patches, and freeze it."""
    freeze_patches: bool = False
    """Do not train a ViT's patch embedding (MoCo v3)."""
    freeze_statistics: bool = False
    """The backbone's BatchNorm keeps the starting weights' statistics, and normalises by them in training too."""
    zero_gains: bool = True
    """From scratch, start the last BatchNorm weight of each residual block at 0, as timm does. `false`: at 1."""
    pooling: Literal["auto", "mean", "cls"] = "auto"
    """How tokens become one feature. `auto`: as the weights say, or else `mean`. Relations use their entities."""
    dim: Annotated[int, Field(ge=1, le=65536)] = 128
    """Width of the projection."""
    head: Literal["none", "linear", "mlp"] = "mlp"
    """The projection head. With `none` the loss acts on the backbone's features."""
    hidden: Annotated[int, Field(ge=1, le=65536)] = 256
    """Width of the hidden layers of the MLP and the predictor."""
    head_layers: Annotated[int, Field(ge=2, le=16)] = 2
    """Linear layers in the MLP."""
    head_norm: bool = False
    """BatchNorm after each layer of the MLP (MoCo v3, SimCLR)."""
    predictor_norm: bool = False
    """End MoCo v3's predictor in BatchNorm, as for ViTs."""
    bn_group: Annotated[int, Field(ge=2)] | None = 32
    """Samples that share BatchNorm statistics and a dropout seed. `null`: the global batch, across processes."""


class Method(Section):
    name: str = "moco"
    """The objective."""
    loss: str | None = None
    """Against a queue, a bank or the batch's keys. Unset: the method's own."""
    temperature: Positive = 0.2
    """Divides similarities. `clip` starts from it and learns it; `conpl` and `contrastive` have none."""
    momentum: Share = 0.99
    """Share of the key encoder kept at each step. 0: there is none, and the query encoder makes keys. 1 freezes it."""
    softness: Share = 0.5
    """`sce`: the share of the target that lies on the negatives."""
    key_temperature: Positive = 0.05
    """`sce`: divides the key's similarities, whose softmax is the soft target."""
    symmetric: bool = False
    """Add the loss with the views swapped, and enqueue the keys of both."""
    similarity: Literal["cosine", "dot"] = "cosine"
    """`dot` leaves projections unnormalised."""
    age_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """A stored negative's logit is multiplied by this to the power of its age."""
    loss_scale: Positive = 1.0
    """Multiplies the loss. The published SupCon recipe needs temperature / 0.07."""
    margin: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """CPL's margin. `proxy`: taken off the true class's cosine. `contrastive`: negatives count above this cosine."""
    slope: Amount = 0.5
    """CPL's slope."""
    closeness: Amount = 0.1
    """ConPL: wrong classes within this of the true class's score are negatives."""


class Queue(Section):
    kind: Literal["fifo", "bank"] = "fifo"
    """`fifo`: the newest keys. `bank`: one row a training sample, written by the query encoder."""
    sides: Literal["first", "second", "both"] | None = None
    """Which side of a pair `pairs` and `clip` store. Unset: neither, or `second` with `negatives.fresh`."""
    size: Annotated[int, Field(ge=1, le=2**26)] = 256
    """K, the number of stored keys (`fifo`)."""
    init: Literal["empty", "random"] = "empty"
    """`random` starts full of random unit vectors, as published."""
    evict: str = "oldest"
    """Which keys leave a full queue (`fifo`)."""
    mask_same_id: bool = True
    """Leave stored features of the query's own sample out of the loss."""
    from_step: Whole = 0
    """The store fills from the start, and is read from this step on. Until then the batch's own negatives serve."""
    offers: Literal["both", "positives", "negatives"] = "both"
    """What a loss with labels takes from the store. The batch's keys give the other kind."""
    delay: Annotated[int, Field(ge=0, le=65536)] = 0
    """Steps that keys wait before they count: older negatives, the same number."""
    sample: Count | None = None
    """Use this many stored entries a step, one draw for the batch: fewer negatives, the same ages."""


class Negatives(Section):
    strategy: Literal["all", "random", "mined", "batch", "given"] = "all"
    """All that the method offers; `count` at random; the `count` hardest; the batch's own; or the data's own."""
    count: Count | None = None
    """Negatives for each query, after filtering."""
    skip: Whole = 0
    """Mining passes over this many of the hardest."""
    fresh: bool = False
    """With `mined`: the store only finds the hardest. They are encoded now, with gradient, and join the batch."""
    min_effect: Share = 0.0
    """With `fresh`: a query mines only if, as stored, its choice would take this much probability from its positive."""
    from_corpus: Whole = 0
    """With `fresh`: passages of the corpus that are encoded in each step, so that they can be mined too."""
    mask_same_label: bool = False
    """Leave out negatives of the query's class. The run then counts as using labels."""
    max_similarity: float | None = None
    """Leave out negatives more similar to the query than this."""
    positive_margin: float | None = None
    """Leave out negatives more similar than the positive, less this."""


class Staleness(Section):
    every: Whole = 50
    """Steps between measurements of drift and harm. They come more often at first, and at the end. 0: never."""
    groups: Count = 8
    """Groups encoded again for one measurement."""


class Refresh(Section):
    policy: str = "none"
    """How stored features are brought up to date."""
    every: Count = 1
    """Steps between refreshes."""
    budget: Count | None = None
    """Most samples encoded in one refresh, in whole groups. Unset: 256, or 64 for `transport`, and at least a group."""
    ridge: Positive = 0.01
    """Regularisation of the `transport` map."""


class Continual(Section):
    tasks: Annotated[int, Field(ge=2)] | None = None
    """Classes arrive in this many tasks, each trained for `train.epochs`."""
    shots: Count | None = 5
    """Samples of each class in tasks after the first. `null`: all."""
    exemplars: Count = 3
    """Samples of each class that are replayed in later tasks and make its prototype."""


class Train(Section):
    epochs: Count = 30
    """Passes over the data. The short last batch of each is dropped."""
    steps: Count | None = None
    """Train for this many steps instead."""
    minutes: Annotated[float, Field(gt=0, le=10**6)] | None = None
    """Or end after this long. The pace is measured at the start, and saved as `steps`."""
    batch_size: Annotated[int, Field(ge=2, le=2**20)] = 128
    """The global batch, whatever the number of processes."""
    per_class: Count | None = None
    """Make each batch of this many samples from each of `batch_size / per_class` classes."""
    micro_batch: Count | None = None
    """Most samples in a backbone at once, in each process. The loss and gradient stay those of the whole batch."""
    optimizer: Literal["sgd", "adamw", "lamb", "lars", "muon"] = "sgd"
    """SGD, LARS and Muon use momentum 0.9. `muon` leaves all but matrices to SGD. `lamb` has relative rates."""
    lr: Amount = 0.06
    """Peak learning rate, never scaled by batch or process count."""
    backbone_lr: Amount | None = None
    """The backbone's peak rate, where it differs from the head's. 0 freezes its weights."""
    head_steps: Whole = 0
    """The head trains alone for this many steps. The backbone then runs the schedule in those that are left."""
    clip: Positive | None = None
    """Scale the gradient down where its norm, over all weights, exceeds this."""
    weight_decay: Amount = 5e-4
    """LARS exempts biases and normalisation parameters."""
    muon_lr: Positive = 0.02
    """Muon's peak learning rate, which `lr` does not change. It follows the same schedule."""
    muon_decay: Amount = 0.05
    """Muon's weight decay, which is decoupled."""
    schedule: Literal["cosine", "cosine_epoch", "step", "constant"] = "cosine"
    """Cosine by step or by epoch; or ×0.1 at 60% and 80% of training."""
    warmup_epochs: Amount = 0.0
    """Length of the linear warm-up."""
    warmup_from: Share = 0.0
    """Where the warm-up starts, as a share of `lr`."""
    cosine_to: Share = 0.0
    """Where the cosine ends, as a share of `lr`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """For the encoders. `auto`: bf16 where the hardware has it, fp16 on older GPUs, else fp32."""
    graph: Literal["auto"] | bool = "auto"
    """Replay the step as a CUDA graph. `auto`: where that is possible. `true`: refuse where it is not."""
    compile: Literal["auto"] | bool = "auto"
    """Run image encoders and augmentation through `torch.compile`. `auto`: on a GPU, where that repays its time."""
    log_every: Count = 10
    """Steps between metric rows."""
    checkpoint_every: Count = 500
    """Steps between checkpoints."""
    deadline_minutes: Annotated[float, Field(ge=0.05, le=10**5)] = 10
    """With several processes: end the job if a step makes no progress for this long."""
    keep: list[Literal["best", "evaluations"]] = []
    """Further checkpoints: `best.pt`, by the first metric on validation data, and `step-N.pt` at each evaluation."""
    extend: str | None = None
    """A finished run or a kept checkpoint to continue, in a new folder. `epochs` and `steps` count from its start."""


class Eval(Section):
    metrics: list[str] = ["knn"]
    """Measured before, during and after training. `[]`: no evaluation."""
    during: Whole = 4
    """Evaluations between the first and the last, evenly spaced."""
    layer: Literal["backbone", "head"] = "backbone"
    """Whose output is evaluated."""
    knn_k: Count = 20
    """Neighbours that vote."""
    knn_temperature: Positive = 0.1
    """A neighbour's vote is exp(cosine / this)."""
    gallery: Count | None = None
    """Fit kNN, probes and prototypes on this many training samples, a fixed draw."""
    finetune_epochs: Count = 10
    """`finetune`: passes over the labelled samples, and at least 300 steps."""
    finetune_lr: Positive = 3e-3
    """`finetune`: AdamW's peak learning rate for the trained backbone."""
    scratch_lr: Positive = 1e-2
    """`finetune`: the same for its control, which starts from random weights."""
    probe: Literal["auto", "imagenet"] = "auto"
    """The linear probe: one that needs no tuning, or MoCo's for the run's method (run by `moco eval` only)."""


class Wandb(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto`: as `WANDB_MODE` or `wandb offline` says; else online if logged in; else local files only."""
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]{1,128}$")] | None = None
    """Unset: W&B's own setting, or else `moco`. At most 128 characters, none of `/ \\ # ? % :`."""
    entity: str | None = None
    """The team or user. Unset: your default."""
    group: Annotated[str, Field(max_length=128)] | None = None
    """A sweep sets this to its name."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = []
    """Each at most 64 characters."""
    upload: list[Literal["views", "neighbours", "export"]] = []
    """What W&B gets beside numbers and settings. `views` and `neighbours` show your data; `export` is the weights."""


class Config(Section):
    """The settings of foreign parts are further sections, each a dict under its part's name."""

    model_config = ConfigDict(extra="allow")

    seed: Whole = 0
    """Decides initial weights, sample order, augmentation, grouping and dropout."""
    out: str | None = None
    """The run folder. Unset: `runs/<recipe>-<hash of the settings>`."""
    data: Data = Data()
    columns: Columns = Columns()
    augment: Augment = Augment()
    model: Model = Model()
    method: Method = Method()
    queue: Queue = Queue()
    negatives: Negatives = Negatives()
    staleness: Staleness = Staleness()
    refresh: Refresh = Refresh()
    continual: Continual = Continual()
    train: Train = Train()
    eval: Eval = Eval()
    wandb: Wandb = Wandb()
    undecided: tuple[str, ...] = Field(default=(), exclude=True)
    """The settings that were given as `auto`. Their fields hold plain values until the data is known."""

    @property
    def open_settings(self) -> tuple[str, ...]:
        """What a run decides at its start."""
        timed = self.train.minutes and not self.train.steps
        return (*self.undecided, "train.steps") if timed else self.undecided

    @property
    def group_size(self) -> int:
        return self.model.bn_group or self.train.batch_size

    @property
    def data_part(self) -> Part:
        return require("data.name", self.data.name)

    @property
    def views_part(self) -> Part:
        return require("augment.views", self.augment.views)

    @property
    def method_part(self) -> Part:
        return require("method.name", self.method.name)

    @property
    def loss_part(self) -> Part | None:
        """None where the method has its own."""
        name = self.method.loss or self.method_part.traits.loss
        return require("method.loss", name) if name else None

    @property
    def policy_part(self) -> Part:
        return require("refresh.policy", self.refresh.policy)

    @property
    def eviction_part(self) -> Part:
        return require("queue.evict", self.queue.evict)

    @property
    def metric_parts(self) -> list[Part]:
        return [require("eval.metrics", name) for name in self.eval.metrics]

    @property
    def step_parts(self) -> list[Part]:
        """Those that run inside a step. A backbone that is no part is timm's or Hugging Face's."""
        backbone = find("model.backbone", self.model.backbone)
        found = backbone, self.method_part, self.loss_part, self.policy_part, self.eviction_part
        return [part for part in found if part]

    @property
    def foreign_parts(self) -> list[Part]:
        return [
            part for part in (self.data_part, self.views_part, *self.step_parts, *self.metric_parts) if part.foreign
        ]

    def options(self, part: Part) -> dict[str, Any]:
        return (self.model_extra or {}).get(part.name, {}) if part.options.model_fields else {}

    def arguments(self, part: Part, offered: object, given: int = 0) -> dict[str, Any]:
        return part.arguments(offered, self.options(part), given)

    def objective_has(self, trait: str) -> Part | None:
        """The method or its loss, if either has this trait."""
        return next((part for part in (self.method_part, self.loss_part) if part and getattr(part.traits, trait)), None)

    @property
    def stored_sides(self) -> tuple[int, ...]:
        """Of a method that has sides."""
        if not self.method_part.traits.sides or self.negatives.strategy == "batch":
            return ()
        unset = (1,) if self.negatives.fresh else ()
        return {"first": (0,), "second": (1,), "both": (0, 1), None: unset}[self.queue.sides]

    @property
    def stores_features(self) -> bool:
        return bool(self.stored_sides) or (self.method_part.traits.stores and self.negatives.strategy != "batch")

    @property
    def uses_bank(self) -> bool:
        return self.queue.kind == "bank"

    @property
    def has_key_encoder(self) -> bool:
        """Of a method that can store. Some have one only to fill their store."""
        return not self.uses_bank and (self.stores_features or self.method_part.traits.keys_without_store)

    @property
    def labelled_in_batch(self) -> bool:
        return self.method_part.traits.forms and bool(self.objective_has("two_views")) and not self.stores_features

    @property
    def two_views(self) -> bool:
        """SupCon as published, and CPL alike: no key encoder and no store, so both views are anchors."""
        return self.labelled_in_batch and self.method.momentum == 0

    @property
    def takes_stored_positives(self) -> bool:
        """By one of our own losses, which can also be told to leave them."""
        loss = self.loss_part
        return bool(loss and loss.traits.two_views and not loss.foreign and not self.method_part.foreign)

    @property
    def uses_labels(self) -> bool:
        by_setting = self.negatives.mask_same_label or self.train.per_class
        return bool(self.objective_has("labels") or by_setting or self.eviction_part.traits.labels)

    @property
    def refresh_budget(self) -> int:
        own = self.policy_part.traits.budget
        return self.refresh.budget or (max(own, self.group_size) if own else 256)
