"""Makes the retrieval benchmark's data from a clone of github.com/xinyadu/nqg or github.com/abachaa/MedQuAD.

python -m tools.benchmarks.pairs squad CLONE OUT --train 2000
"""

import argparse
import json
import random
from pathlib import Path
from xml.etree import ElementTree

Splits = dict[str, list[tuple[str, str]]]
ANSWER_WORDS = 40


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


def main() -> None:
    makers = {"squad": squad, "medquad": medquad}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=makers)
    parser.add_argument("clone", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", type=int, help="keep only the first so many training pairs")
    options = parser.parse_args()
    splits = makers[options.name](options.clone)
    held_out = {text for name in ("val", "test") for pair in splits[name] for text in pair}
    splits["train"] = [pair for pair in splits["train"] if held_out.isdisjoint(pair)][: options.train]
    options.out.mkdir(parents=True)
    for name, pairs in splits.items():
        rows = (json.dumps({"text": question, "second": passage}) + "\n" for question, passage in pairs)
        (options.out / f"{name}.jsonl").write_text("".join(rows))
        print(f"{name}: {len(pairs):,} pairs, over {len({passage for _, passage in pairs}):,} passages")


if __name__ == "__main__":
    main()
