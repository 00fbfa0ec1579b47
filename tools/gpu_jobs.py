"""The jobs of tools/check_gpu.py, in order of worth. Each gives its commands, and how to read their results."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import matplotlib as mpl
import numpy as np
import torch
from joblib import cpu_count

from moco.runs.folder import RunFolder
from moco.studies.report.charts import STYLE, Chart, pen_for
from tools.benchmarks.commands.text import make_model
from tools.benchmarks.stream import made_up

ROOT = Path(__file__).resolve().parents[1]
# kNN by epoch, from the log that the CIFAR-10 notebook of facebookresearch/moco has saved.
PUBLISHED = {1: 32.0, 10: 48.0, 20: 61.4, 50: 73.3, 100: 78.1, 150: 81.2, 200: 82.6}
_CAPPED = """import sys, torch
from moco.commands.main import main
if torch.cuda.is_available():
    torch.cuda.set_per_process_memory_fraction(min(1.0, {} / torch.cuda.get_device_properties(0).total_memory))
sys.exit(main())"""
_WITHOUT_TRITON = "import sys; sys.modules['triton'] = None; from moco.commands.main import main; sys.exit(main())"
_TINY = "train.device=cpu train.batch_size=8 model.bn_group=4 queue.size=16"
_UNSCORED = ["eval.metrics=[]"]
_COMPARED_STEPS = 3  # rounding grows in training


@dataclass(frozen=True)
class Ended:
    status: int
    output: str


def _last_line(ended: list[Ended]) -> str:
    return (ended[0].output.strip().splitlines() or [""])[-1]


@dataclass(frozen=True)
class Check:
    """One row of the report. Its commands run side by side, and `read` gives its figures once all have passed."""

    name: str
    commands: list[list[str]]  # Python's arguments
    read: Callable[[list[Ended]], str] = _last_line
    may_fail: bool = False  # `read` also explains a failure
    fresh: list[Path] = field(default_factory=list)  # run folders to remove first, where resuming would spoil a figure


@dataclass(frozen=True)
class Machine:
    out: Path
    cifar: str | None  # data.root; unset, it is downloaded
    jpegs: str | None
    text_model: str | None  # unset, the `retrieval` recipe's
    rehearsal: bool  # on a CPU, with all sizes made tiny

    @cached_property
    def cifar_words(self) -> list[str]:
        root = self.cifar or (self.rehearsal and self._made_up("cifar", 64, (32, 32), scored=True))
        return [f"data.root={root}"] if root else []

    @cached_property
    def jpeg_root(self) -> str:
        count, size = (16, (64, 48)) if self.rehearsal else (1024, (500, 375))
        return self.jpegs or str(self._made_up("jpegs", count, size))

    def _made_up(self, name: str, count: int, size: tuple[int, int], scored: bool = False) -> Path:
        folder = self.out / "data" / name
        if not (folder / ".whole").exists():
            images = sorted((made_up(folder, count, size) / "train/all").iterdir())
            for number, path in enumerate(images if scored else []):
                place = folder / ("test" if number < 16 else "train") / f"class{number % 2}"
                place.mkdir(parents=True, exist_ok=True)
                path.rename(place / path.name)
            (folder / ".whole").touch()
        return folder

    def train(self, name: str, recipe: str, *words: str, tiny: str = "") -> tuple[list[str], RunFolder]:
        """The arguments of `moco`, and the run's folder. A rehearsal has the `tiny` settings on top."""
        folder = RunFolder(self.out / "runs" / name)
        given = [*words, *(f"{_TINY} {tiny}".split() if self.rehearsal else []), f"out={folder.path}"]
        settings = dict(word.split("=", 1) for word in given)
        return ["train", recipe, *(f"{key}={value}" for key, value in settings.items())], folder


def _pace(folder: RunFolder, ended: object = None) -> str:
    summary = folder.summary()
    graph = "replayed" if summary["captured"] else "eager"
    return f"{summary['samples_per_second']:,.0f} images/s, {summary['peak_memory_mb']:,.0f} MB, {graph}"


def tests(machine: Machine) -> Iterator[Check]:
    options = ["-m", "cuda", "-q", "--tb=line", f"--numprocesses={0 if machine.rehearsal else min(8, cpu_count())}"]
    yield Check("The CUDA tests", [["-m", "pytest", str(ROOT / "tests/test_cuda.py"), *options]])


def _over_the_published_curve(folder: RunFolder, plot: Path) -> str:
    summary, epochs = folder.summary(), folder.config().train.epochs
    scores = {row["step"] * epochs / summary["steps"]: row["knn"] for row in folder.rows() if "knn" in row}
    with mpl.rc_context(STYLE):
        chart = Chart()
        for index, (name, curve) in enumerate({"moco train cifar10": scores, "As published": PUBLISHED}.items()):
            chart.axes.plot(list(curve), list(curve.values()), label=name, **pen_for(index))
        chart.axes.set(xlabel="Epoch", ylabel="kNN accuracy (%)")
        plot.write_bytes(chart.finished().render("svg"))
    shared = [epoch for epoch in PUBLISHED if epoch in scores]
    along = "; ".join(f"epoch {epoch}: {scores[epoch]:.1f} ({PUBLISHED[epoch]})" for epoch in shared)
    return f"kNN (published): {along}. {summary['train_seconds']:.0f} s of training; {_pace(folder)}. See {plot.name}"


def accuracy(machine: Machine) -> Iterator[Check]:
    tiny = "train.epochs=1 data.limit=16 eval.gallery=16 model.small_stem=false"
    arguments, folder = machine.train("cifar10", "cifar10", *machine.cifar_words, "eval.during=19", tiny=tiny)
    plot = machine.out / "accuracy.svg"
    yield Check("cifar10, 200 epochs", [["-m", "moco", *arguments]], lambda _: _over_the_published_curve(folder, plot))


def _in_its_time(folder: RunFolder, ended: object = None) -> str:
    summary = folder.summary()
    epochs = summary["steps"] * summary["batch_size"] / summary["train_samples"]
    return f"kNN {summary['knn']:.1f} after {epochs:.1f} epochs, {summary['train_seconds']:.0f} s of them training"


def long(machine: Machine) -> Iterator[Check]:
    """The scores are those of lightly's benchmark: 200 neighbours, on the backbone."""
    words = ["data.name=cifar10", *machine.cifar_words, "eval.during=0", "eval.knn_k=200"]
    for seconds in (20, 60, 300):
        tiny = f"train.minutes={seconds / 6000:g} model.backbone=convnet16"
        arguments, folder = machine.train(
            f"long{seconds}", "folder", *words, f"train.minutes={seconds / 60:g}", tiny=tiny
        )
        read = partial(_in_its_time, folder)
        yield Check(f"folder on CIFAR-10 in {seconds} s", [["-m", "moco", *arguments]], read, fresh=[folder.path])


def _crashes(ended: list[Ended]) -> str:
    failed = [one for one in ended if one.status]
    causes = "".join(f"; status {one.status}: {_last_line([one])}" for one in failed)
    return f"{len(failed)} of {len(ended)} crashed{causes}"


def shared(machine: Machine) -> Iterator[Check]:
    """Started by hand, since a sweep would turn the graphs off."""
    words = [*machine.cifar_words, *_UNSCORED, "train.optimizer=muon", "train.steps=600", "train.graph=true"]
    tiny = "train.steps=2 train.graph=auto train.precision=fp32 model.backbone=convnet16 model.small_stem=false"
    for turn in range(1, 3 if machine.rehearsal else 9):
        precision = "bf16" if turn % 2 else "fp16"
        own = [*words, f"train.precision={precision}"]
        runs = [machine.train(f"shared{turn}-{seed}", "cifar10", *own, f"seed={seed}", tiny=tiny) for seed in range(4)]
        commands, folders = [["-m", "moco", *arguments] for arguments, _ in runs], [folder.path for _, folder in runs]
        yield Check(f"Muon in four processes on one card, {precision}, turn {turn}", commands, _crashes, True, folders)


def _table(ended: list[Ended]) -> str:
    rows = re.findall(r"^\| (.+) \| (.+) \|$", ended[0].output, re.M)[2:]
    return "<br>".join(f"{work}: {result}" for work, result in rows)


def speed(machine: Machine) -> Iterator[Check]:
    bench = [str(ROOT / "tools/bench.py"), "--rounds=3", "--seconds=0.7"]
    if machine.rehearsal:
        tiny = "train.batch_size=8 model.bn_group=4 model.backbone=convnet16 model.small_stem=false"
        bench = [bench[0], "--rounds=1", "--seconds=0.01", "--device=cpu", "--settings", tiny]
    yield Check("A cifar10 epoch, and a million keys", [[*bench, "gpu"]], _table)
    yield Check("imagenet_v2", [[*bench, "imagenet", f"--root={machine.jpeg_root}"]], _table)
    model = machine.text_model
    if machine.rehearsal and not model:
        make_model(model := machine.out / "data/bert")
    yield Check(
        "A retriever", [[*bench, "retriever", f"--settings={f'model.backbone={model}' if model else ''}"]], _table
    )


def small(machine: Machine) -> Iterator[Check]:
    words = [f"data.root={machine.jpeg_root}", *_UNSCORED, "train.steps=60", "queue.size=1024"]
    tiny = "train.steps=2 data.size=32 model.backbone=convnet16"
    scripts = {f"in {size} GB": _CAPPED.format(size * 1e9) for size in (16, 24)} | {"without Triton": _WITHOUT_TRITON}
    for name, script in scripts.items():
        arguments, folder = machine.train(name.replace(" ", "-"), "imagenet_v2", *words, tiny=tiny)

        def read(ended: list[Ended], folder: RunFolder = folder) -> str:
            said = re.findall(r"^(?:moco|Warning): (.*(?:memory|eagerly).*)", ended[0].output, re.M)
            return " ".join([f"Trains: {_pace(folder)}." if folder.finished else "Stops.", *said]) or _last_line(ended)

        yield Check(f"imagenet_v2 {name}", [["-c", script, *arguments]], read, True, [folder.path])


def ranks(machine: Machine) -> Iterator[Check]:
    count = 2 if machine.rehearsal else min(8, 2 ** (torch.cuda.device_count().bit_length() - 1))
    if count < 2:
        yield Check("Several cards", [], lambda _: "Not run: this machine has one GPU.")
        return
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    words, folders = [*machine.cifar_words, *_UNSCORED], {}
    tiny = "train.steps=8 model.backbone=convnet16 model.small_stem=false"
    exact = [*words, "train.precision=fp32", "train.steps=8", "train.log_every=1"]
    # For the scaling, each card has the batch that one card has alone.
    for name, launcher, settings in (
        ("exact on one", [], exact),
        ("exact on all", torchrun, exact),
        ("fast on one", [], [*words, "train.steps=500"]),
        ("fast on all", torchrun, [*words, "train.steps=500", f"train.batch_size={512 * count}"]),
    ):
        arguments, folder = machine.train(name.replace(" ", "-"), "cifar10", *settings, tiny=tiny)
        folders[name] = folder
        read = partial(_pace, folder)
        yield Check(f"cifar10, {name}", [[*launcher, "-m", "moco", *arguments]], read, fresh=[folder.path])

    def compare(_: list[Ended]) -> str:
        one, several = (np.array([row["loss"] for row in folders[f"exact on {who}"].rows()]) for who in ("one", "all"))
        gap = np.abs(one - several)[:_COMPARED_STEPS].max()
        alone, together = (folders[f"fast on {who}"].summary()["samples_per_second"] for who in ("one", "all"))
        return f"The first {_COMPARED_STEPS} losses differ by {gap:.1e} at most; scaling {together / alone / count:.0%}"

    yield Check(f"{count} ranks against one", [], compare)


JOBS = {job.__name__: job for job in (tests, accuracy, long, shared, speed, small, ranks)}
