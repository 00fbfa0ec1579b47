"""Each benchmark yields lines of a table. Folders of images are made up on the spot."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from joblib import cpu_count

from moco.evaluation import classifiers, features
from moco.runs.opening import build_source
from moco.system.device import peak_memory_mb
from tools.benchmarks import baselines, ours
from tools.benchmarks.race import Pace, race
from tools.benchmarks.stream import Lines, made_up, opening, stream, tables

QUEUES = (4096, 65536, 262144, 1048576)
_CIFAR_STEPS = 50_000 // 512


def step(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    on_gpu = pace.device.type == "cuda"
    worker_counts = [min(16, cpu_count())] if on_gpu else sorted({0, 1, min(8, cpu_count())})
    variants = {"float32": ["train.precision=fp32"], "default precision": []}
    for count in QUEUES[:2]:
        words = ["recipe=fashion", f"queue.size={count}", *extra]
        contenders = {name: partial(ours.training, [*words, *more], pace.device) for name, more in variants.items()}
        contenders |= {str(n): partial(baselines.training, words, n, pace.device) for n in worker_counts}
        laps = race(contenders, pace, lead_in=2 * max(worker_counts) + 1)
        workers = max(map(str, worker_counts), key=lambda name: laps[name].rate)
        best = laps[workers]
        yield f"fashion, K={count:,}, {baselines.NAME}, {workers} workers", f"{best.rate:,.0f}/s, {best.memory:,.0f} MB"
        for name in variants:
            lap = laps[name]
            yield f"fashion, K={count:,}, {name}", f"{lap.rate:,.0f}/s, {lap.memory:,.0f} MB, {lap.over(best)}"


def refresh(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    transport = ["method.momentum=0", "refresh.policy=transport"]
    variants = {"moco": []} | {f"{count} anchors": [*transport, f"refresh.budget={count}"] for count in (256, 64, 32)}
    words = ["recipe=fashion", "queue.size=16384", "staleness.every=0", *extra]
    laps = race({name: partial(ours.training, [*words, *more], pace.device) for name, more in variants.items()}, pace)
    moco = laps.pop("moco")
    for name, lap in laps.items():
        yield f"Step time of transport over MoCo, K=16,384, {name}", moco.over(lap)


def _cifar(scratch: Path, extra: list[str]) -> list[str]:
    """Several of a loader's batches for each of its workers, so that it seldom starts an epoch."""
    count = 32768 if torch.cuda.is_available() else 2048
    folder = scratch / "cifar" if (scratch / "cifar").exists() else made_up(scratch / "cifar", count, (32, 32))
    return ["recipe=cifar10", f"data.root={folder}", *(word for word in extra if not word.startswith("data.root="))]


def counts(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    small = ["recipe=cifar10", f"data.root={made_up(scratch / 'few', 512, (32, 32))}", "train.batch_size=128"]
    small.append("model.bn_group=16")  # eight groups, as in the recipe
    variants = {"": [], ", transport": ["refresh.policy=transport"], ", oldest": ["refresh.policy=oldest"]}
    for name, more in (variants | {", streamed": ["data.stream=true"]}).items():
        operators, uploads = ours.counts([*small, *more])
        yield f"A cifar10 step on the GPU path{name}", f"{operators:,} operators, {uploads} made from host data"


def resnet(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    words = _cifar(scratch, extra)
    contenders = {
        "whole": partial(ours.training, [*words, "queue.mask_same_id=true"], pace.device),
        "bare": partial(baselines.encoder_passes, words, pace.device),
    }
    laps = race(contenders, pace)
    yield "Whole cifar10 step over the bare ResNet-18 passes", laps["bare"].over(laps["whole"])
    yield "An epoch of cifar10", f"{_CIFAR_STEPS * 512 / laps['whole'].rate:.2f} s"


def gpu(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    """The recipe is too short to be compiled."""
    words, workers, device = [*_cifar(scratch, extra), "train.compile=false"], min(16, cpu_count()), pace.device
    variants = {
        "cifar10": words,
        "not captured": [*words, "train.graph=false"],
        f"K={QUEUES[-1]:,}": [*words, f"queue.size={QUEUES[-1]}"],
        "transport": [*words, "method.momentum=0", "refresh.policy=transport"],
    }
    contenders = {name: partial(ours.training, own, device) for name, own in variants.items()}
    contenders["theirs"] = partial(baselines.training, words, workers, device)
    laps = race(contenders, pace, lead_in=2 * workers + 1 if device.type == "cuda" else 0)
    whole = laps["cifar10"]
    yield "An epoch of cifar10", f"{_CIFAR_STEPS * 512 / whole.rate:.2f} s, {whole.memory:,.0f} MB"
    yield f"Its speed over {baselines.NAME} with {workers} workers", whole.over(laps["theirs"])
    for name in list(variants)[1:]:
        yield f"Step time over that of cifar10: {name}", whole.over(laps[name])


def imagenet(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    """One after the other, since each takes 35 GB of a GPU."""
    if not any(word.startswith("data.root=") for word in extra):
        extra = [*extra, f"data.root={made_up(scratch / 'imagenet', 1024, (500, 375))}"]
    for name, cache in (("from JPEG files", "none"), ("decoded once", "auto")):
        words = ["recipe=imagenet_v2", f"data.cache={cache}", *extra]
        lap = race({name: partial(ours.training, words, pace.device)}, pace, lead_in=3)[name]
        yield f"imagenet_v2, {name}", f"{lap.rate:,.0f} images/s, {lap.memory:,.0f} MB"


def _extra_memory(count: int, device: torch.device) -> float:
    run, _ = ours.loss(count, device)
    before = peak_memory_mb(device)
    for _ in range(3):
        run()
    return peak_memory_mb(device) - before


def loss(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    device, count = pace.device, 65536
    others = {
        "the matmul floor": partial(baselines.matmul_floor, count, False, device),
        "the same products in the fastest library": partial(baselines.matmul_floor, count, True, device),
        "the textbook form": partial(baselines.loss, count, True, device),
    }
    if baselines.HAS_LIGHTLY:
        others["lightly"] = partial(baselines.loss, count, False, device)
    laps = race({str(size): partial(ours.loss, size, device) for size in QUEUES} | others, pace)
    for name in others:
        yield f"InfoNCE at K={count:,}: speed over {name}", laps[str(count)].over(laps[name])
    with ProcessPoolExecutor(2, get_context("spawn"), max_tasks_per_child=1) as pool:
        for size, memory in zip(QUEUES, pool.map(partial(_extra_memory, device=device), QUEUES)):
            time_ms = 1000 / laps[str(size)].rate
            yield (
                f"InfoNCE at K={size:,}",
                f"{time_ms:.1f} ms, {1e6 * time_ms / size:.0f} ns a key, {memory:.0f} MB extra",
            )


def startup(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    folders = [made_up(scratch / f"count{count}", count, (32, 32)) for count in (2000, 20_000)]
    for streamed in (False, True):
        times: dict[Path, list[float]] = {folder: [] for folder in folders}
        for folder in folders * 3:
            config = ours.settings(["recipe=folder", f"data.root={folder}", f"data.stream={streamed}"], pace.device)
            began = time.perf_counter()
            build_source(config, pace.device)
            times[folder].append(time.perf_counter() - began)
        few, many = map(min, times.values())
        yield (
            f"Opening 2,000 and 20,000 images, {'streamed' if streamed else 'resident'}",
            f"{few:.3f} s, {many:.3f} s: {many / few:.1f}×",
        )
    probe = "import sys; from moco.commands.main import main; main(['--help']); main(['train', 'no=1']); "
    probe += "print('torch' in sys.modules)"
    began = time.perf_counter()
    imported = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True).stdout.split()[-1]
    yield "Help and a refused setting", f"{time.perf_counter() - began:.2f} s, torch imported: {imported}"


def _private_memory_mb() -> float:
    """Linux's count of this process's own pages, which leaves out those of files."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000


def _evaluation_memory(count: int, device: torch.device) -> float:
    centres, labels = torch.randn(10, 256), np.arange(count) % 10
    samples = [_private_memory_mb()]

    def watch() -> None:
        while not time.sleep(0.01):
            samples.append(_private_memory_mb())

    threading.Thread(target=watch, daemon=True).start()
    train = features.allocate(count, 256)
    for rows in features.row_ranges(count, 256):
        train[rows] = centres[labels[rows]] + torch.randn_like(train[rows])
    for classify in (classifiers.knn, classifiers.nearest_prototype, classifiers.linear_probe):
        classify(train, labels, train[:1000], device)
    return max(samples) - samples[0]


def evaluation(pace: Pace, scratch: Path, extra: list[str]) -> Lines:
    for count in (300_000, 1_000_000):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            memory = pool.submit(_evaluation_memory, count, pace.device).result()
        yield f"kNN, prototypes and probe on {count:,} × 256 features", f"{memory:.0f} MB extra"


CASES = {
    case.__name__: case
    for case in (counts, step, refresh, resnet, loss, stream, opening, tables, startup, evaluation, gpu, imagenet)
}
