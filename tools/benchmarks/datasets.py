"""Makes the benchmarks' data from its public sources. See docs/measurements.md.

python -m tools.benchmarks.datasets squad SOURCE OUT --train 2000

squad      SOURCE is a clone of github.com/xinyadu/nqg
medquad    SOURCE is a clone of github.com/abachaa/MedQuAD
omniglot   SOURCE holds images_background and images_evaluation, from github.com/brendenlake/omniglot; OUT is an .npz
"""

import argparse
import json
import random
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

Splits = dict[str, list[tuple[str, str]]]
ANSWER_WORDS = 40
OMNIGLOT_PIXELS = 32


def squad(clone: Path) -> Splits:
    """Du et al.'s questions, each with the sentence that answers it. Their test file trains; dev is halved."""

    def read(name: str) -> list[tuple[str, str]]:
        files = (clone / "data" / "processed" / f"{side}-{name}.txt" for side in ("tgt", "src"))
        return list(zip(*(map(str.strip, file.read_text().splitlines()) for file in files), strict=True))

    train, dev = list(dict.fromkeys(read("test"))), list(dict.fromkeys(read("dev")))
    return {"train": train, "val": dev[: len(dev) // 2], "test": dev[len(dev) // 2 :]}


def medquad(clone: Path) -> Splits:
    """Answers are cut short, and each counts once. The split is by topic: a fifth for `val`, a fifth for `test`."""
    splits: Splits = {"train": [], "val": [], "test": []}
    seen = {""}
    for file in sorted(clone.glob("*/*.xml")):
        document = ElementTree.parse(file).getroot()
        topic = (document.findtext("Focus") or "").strip().lower()
        name = random.Random(topic).choice(["train", "train", "train", "val", "test"])
        for pair in document.iter("QAPair"):
            answer = " ".join((pair.findtext("Answer") or "").split()[:ANSWER_WORDS])
            if answer not in seen:
                seen.add(answer)
                splits[name].append(((pair.findtext("Question") or "").strip(), answer))
    random.Random(0).shuffle(splits["train"])  # so that `--train` takes from every source
    return splits


def write_pairs(splits: Splits, out: Path, limit: int | None) -> None:
    """No training pair shares a text with a held-out one."""
    held_out = {text for name in ("val", "test") for pair in splits[name] for text in pair}
    splits["train"] = [pair for pair in splits["train"] if held_out.isdisjoint(pair)][:limit]
    out.mkdir(parents=True)
    for name, pairs in splits.items():
        rows = (json.dumps({"text": question, "second": passage}) + "\n" for question, passage in pairs)
        (out / f"{name}.jsonl").write_text("".join(rows))
        print(f"{name}: {len(pairs):,} pairs, over {len({passage for _, passage in pairs}):,} passages")


def write_omniglot(source: Path, out: Path) -> None:
    """White on black. The evaluation alphabets go to validation and test in turn, so no class is in two splits."""
    train, evaluation = (sorted((source / f"images_{name}").iterdir()) for name in ("background", "evaluation"))
    arrays, first = {}, 0
    for name, alphabets in (("train", train), ("val", evaluation[::2]), ("test", evaluation[1::2])):
        classes = [sorted(folder.glob("*.png")) for alphabet in alphabets for folder in sorted(alphabet.iterdir())]
        drawings = (Image.open(file).convert("L") for files in classes for file in files)
        small = [drawing.resize((OMNIGLOT_PIXELS, OMNIGLOT_PIXELS), Image.Resampling.BOX) for drawing in drawings]
        arrays[f"{name}_images"] = 255 - np.stack(small)
        arrays[f"{name}_labels"] = first + np.repeat(np.arange(len(classes)), list(map(len, classes)))
        first += len(classes)
        print(f"{name}: {len(small):,} drawings in {len(classes)} classes")
    np.savez_compressed(out, **arrays)


def main() -> None:
    pairs = {"squad": squad, "medquad": medquad}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[*pairs, "omniglot"])
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", type=int, help="keep only the first so many training pairs")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists already")
    if options.name == "omniglot":
        write_omniglot(options.source, options.out)
    else:
        write_pairs(pairs[options.name](options.source), options.out, options.train)


if __name__ == "__main__":
    main()
