"""`split()`: the one place that decides which samples are trained on, and which are scored."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from moco.config.schema import Data
from moco.data import earlier
from moco.data.content import among, text_keys, unique
from moco.data.draws import hashed, subset
from moco.data.evidence import NAMES, split_depths, weigh, with_class_folders
from moco.data.known import Known, Rules
from moco.data.notices import counted, leave_out, some
from moco.data.readers.numbers import numbers_in
from moco.data.table import (
    NO_SPLIT,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    Inventory,
    SampleTable,
    Splits,
    distinct,
    filled,
)
from moco.errors import MocoError

log = logging.getLogger("moco")
_SHARED = " In a table, name a column that is meant to recur in data.shared_columns."
_DRAWN_TEST, _DRAWN_VALIDATION = 0.2, 0.1
_FOLDERS_BESIDE_TRAIN = 3  # with more than these and nothing held out, `train` is likely one class of many
Answers = Literal["labels", "scores", "pairs"]  # what a held-out sample needs in order to be scored


def _name_the_unused(table: SampleTable, declared: np.ndarray, data: Data) -> None:
    unused = table.take(np.flatnonzero(declared == NO_SPLIT))
    if table.has("folder") and len(table.files) == 1:
        folders, folder_of = distinct(unused.cells["folder"])
        counts: Counter[str] = Counter()
        for folder, count in zip(folders, np.bincount(folder_of)):
            counts[folder.partition("/")[0] or "."] += int(count)
        if len(counts.keys() - {"."}) > _FOLDERS_BESIDE_TRAIN and not (declared > TRAIN).any() and not data.files:
            raise MocoError(
                f"In {data.root}, the training folder may be one class among {some(list(counts), 3)}. To train on "
                "them all, set data.train_names=none. To train on it alone, choose it in data.files."
            )
        noun, each = "folder", "file"
    else:
        counts = Counter({file.name: int(count) for file, count in zip(table.files, np.bincount(unused.file)) if count})
        noun, each = "file", "sample"
    leave_out([f"{name} ({counted(n, each)})" for name, n in counts.items()], f"named for no split (see {NAMES})", noun)


def _in_last_classes(table: SampleTable, data: Data) -> np.ndarray:
    """Metric learning's usual split: the first classes train, and the others are never seen."""
    labels = np.full(len(table), -1) if table.labels is None else table.labels
    classes = np.setdiff1d(labels, [-1])
    count = int(len(classes) * data.test_classes)
    if min(count, len(classes) - count) < 2:
        raise MocoError(
            f"data.test_classes={data.test_classes} must leave two classes to train on and two to score, and "
            f"{data.root} has {len(classes)} in all. Give each class a folder, or set data.test_classes=0."
        )
    log.info(
        "No split is named, so the %d classes from %s on are the test split.", count, table.classes[classes[-count]]
    )
    return labels >= classes[-count]


def _declared(table: SampleTable, data: Data, bare_classes: bool) -> tuple[SampleTable, bool]:
    """The rows that are in a split, with that split and their labels, and whether the data names any split."""
    declared = weigh(table, data)
    has_splits = bool((declared >= 0).any())
    if not has_splits:
        declared[:] = TRAIN
    elif (declared == NO_SPLIT).any():
        _name_the_unused(table, declared, data)
    if not table.unit and (has_splits or bare_classes or data.test_classes):
        table = with_class_folders(table, partial(split_depths, data=data), declared)
    if data.test_classes and not has_splits:
        declared[_in_last_classes(table, data)], has_splits = TEST, True
    table = replace(table, declared=declared).take(np.flatnonzero(declared >= 0))
    if table.labels is None:
        return table, has_splits
    labels, training = table.labels, table.declared == TRAIN
    if len(np.unique(labels[training & (labels >= 0)])) < 2:  # one class tells nothing
        labels = np.where(training, -1, labels)
    return replace(table, labels=labels if len(np.unique(labels[labels >= 0])) > 1 else None), has_splits


def inventory_of(table: SampleTable, known: Known) -> Inventory:
    """Each digest covers the sample's split and label too."""
    if not known.rules.whole_files:
        digests = earlier.digests(table)
    else:
        labels = 0 if table.labels is None else text_keys([*table.classes, ""])[table.labels]
        digests = hashed(table.digests, table.declared, labels)
    if known.manifest:
        digests[table.lost] = known.manifest.inventory.digests[table.lost]
    return Inventory.of(table, digests)


def _groups(table: SampleTable, rows: np.ndarray) -> np.ndarray:
    """For each of `rows`, the first of them that shared content links it to, however indirectly."""
    from scipy.sparse import coo_array, csgraph

    mine = table.contents.owned_by(rows)
    owners = table.contents.owners[mine]
    _, first, kind = np.unique(table.contents.keys[mine], return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(owners), dtype=bool), (owners, owners[first][kind])), shape=(len(table),) * 2)
    groups = csgraph.connected_components(links, directed=False)[1][rows]
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return rows[first][group]


def _draw(table: SampleTable, rows: np.ndarray, share: float, rules: Rules) -> np.ndarray:
    """A fixed draw of whole groups, the same share from every class. Only what has a label can be scored."""
    if table.labels is not None:
        rows = rows[table.labels[rows] >= 0]
    firsts = _groups(table, rows) if rules.by_content else rows
    groups, sizes = np.unique(firsts, return_counts=True)
    groups = groups[sizes <= max(share * len(rows), np.median(sizes))]  # one that links much of the data stays
    classes = np.zeros(len(groups)) if table.labels is None else table.labels[groups]
    members = [groups[classes == label] for label in np.unique(classes)]
    drawn = rows[np.isin(firsts, np.concatenate([own[subset(len(own), round(len(own) * share))] for own in members]))]
    if not len(drawn) and len(sizes) < len(rows):
        linked = f"by the content that they share, the {len(rows):,} form {counted(len(sizes), 'group')}"
        raise MocoError(f"There are too few samples to hold any out: {linked}.{_SHARED}")
    if not len(drawn):
        raise MocoError("There are too few samples to hold any out.")
    return drawn


def _draw_classes(labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    classes = np.setdiff1d(labels[rows], [-1])
    if len(classes) < 4:
        raise MocoError(
            f"The test classes are unseen, so validation takes whole classes, and {len(classes)} are too few for that. "
            "Give the data a validation split."
        )
    return rows[np.isin(labels[rows], classes[subset(len(classes), max(2, round(len(classes) * _DRAWN_VALIDATION)))])]


def _mostly_unseen(labels: np.ndarray, train: np.ndarray, held_out: np.ndarray) -> bool:
    wanted = np.unique(labels[held_out])
    return 2 * len(np.setdiff1d(wanted, labels[train])) > len(wanted)


def _has_unseen_classes(table: SampleTable, train: np.ndarray, scored: np.ndarray, rules: Rules) -> bool:
    """A few such classes among many known ones are more likely a typing error, and are refused."""
    if table.labels is None or not rules.unseen_classes:
        return False
    unseen = np.setdiff1d(table.labels[scored], table.labels[train])
    if not len(unseen):
        return False
    names = [table.classes[label] for label in np.setdiff1d(table.labels[train], [-1])]
    spellings = {name.casefold().strip() for name in names}
    respelt = [label for label in unseen if table.classes[label].casefold().strip() in spellings]
    if respelt or not _mostly_unseen(table.labels, train, scored):
        label = next(iter(respelt), unseen[0])
        raise table.error(
            scored[(table.labels[scored] == label).argmax()],
            f"{table.classes[label]} is not a class of the training split, which has {some(names)}. Held-out classes "
            "must all be known by name, or else be mostly new.",
        )
    return True


def _without_held_out(table: SampleTable, train: np.ndarray, held_out: np.ndarray, rules: Rules) -> np.ndarray:
    shared = table.contents.holding(train, table.contents.of(held_out))
    if not shared.any():
        return train
    names = some([table.name(row) for row in train[shared][:3]])
    which = f"{shared.sum():,} of {len(train):,} training samples"
    if not rules.by_content:
        earlier.warn_of_leak(f"{which} share content with held-out ones, such as {names}")
        return train
    if shared.all():
        advice = _SHARED if table.unit == "line" else ""
        raise MocoError(f"All training samples share content with held-out ones, such as {names}.{advice}")
    log.warning("Left out %s that share content with held-out ones, such as %s.", which, names)
    return train[~shared]


def _withheld(table: SampleTable, train: np.ndarray, held_out: np.ndarray, withhold: bool) -> np.ndarray:
    """The keys of all that is held out, which the source then keeps out of the extras of its training rows."""
    extras = table.extras
    keys = np.concatenate([table.contents.of(held_out), extras.of(held_out)])
    own = extras.of(train)
    shared = unique(own[among(own, keys)])
    if not len(shared):
        return keys
    which = f"{len(shared):,} of {len(unique(own)):,} training {extras.noun}"
    if not withhold:
        earlier.warn_of_leak(f"{which} are held out too")
        return keys[:0]
    log.warning("Left out %s that are also held out.", which)
    return keys


def scores_of(table: SampleTable, rows: np.ndarray) -> np.ndarray | None:
    """None where these rows have no scores."""
    if not table.has("score") or not filled(table.cells["score"])[rows].any():
        return None
    return numbers_in(table, "score", rows=rows)


def scoring_enough(scores: np.ndarray, data: Data) -> np.ndarray:
    if data.min_score is None:
        raise MocoError("The pairs have scores. Set data.min_score to say which count as right.")
    return scores >= data.min_score


def _filtered(table: SampleTable, train: np.ndarray, data: Data) -> np.ndarray:
    scores = scores_of(table, train)
    if scores is None:
        return train
    kept = train[scoring_enough(scores, data)]
    if not len(kept):
        raise MocoError(f"No training pair reaches data.min_score={data.min_score:g}.")
    log.info(
        "%d of %d pairs score at least data.min_score=%g, and are trained on.", len(kept), len(train), data.min_score
    )
    return kept


def _limited(train: np.ndarray, data: Data) -> np.ndarray:
    if data.limit and data.limit < len(train):
        log.info("data.limit keeps %s of %s.", f"{data.limit:,}", counted(len(train), "training sample"))
    return train[subset(len(train), data.limit)]


def _with_labels(table: SampleTable, rows: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Those that can be scored. A lone `test/unknown` is no class, and nothing finds a class of one sample."""
    if table.labels is None:
        return rows[:0]
    rows = rows[table.labels[rows] >= 0]
    classes, sizes = np.unique(table.labels[rows], return_counts=True)
    all_new = not np.isin(classes, table.labels[train]).any()
    return rows[:0] if all_new and (len(classes) < 2 or sizes.max() < 2) else rows


def _with_scores(table: SampleTable, rows: np.ndarray, is_test: bool) -> np.ndarray:
    """Those that can be scored. A score that is kept secret is usually -1, or else the same throughout."""
    scores = scores_of(table, rows)
    if scores is None:
        return rows[:0] if is_test else rows
    if scores.max() > 1 and (scores[scores < 0] == -1).all():
        rows, scores = rows[scores >= 0], scores[scores >= 0]
    return rows[:0] if is_test and np.ptp(scores) == 0 else rows


def _with_answers(
    table: SampleTable, rows: np.ndarray, train: np.ndarray, split: int, answers: Answers, data: Data
) -> np.ndarray:
    if answers == "labels":
        kept, lacking = _with_labels(table, rows, train), "labels that can be scored"
    elif answers == "scores":
        kept, lacking = _with_scores(table, rows, split == TEST), "scores that tell them apart"
    else:
        scores = scores_of(table, rows) if split == TEST else None
        kept, lacking = rows if scores is None or scoring_enough(scores, data).any() else rows[:0], "a right answer"
    if len(kept) < len(rows):
        unscored = counted(len(rows) - len(kept), f"{SPLITS[split]} sample")
        log.info("Not scored, nor trained on: %s without %s.", unscored, lacking)
    return kept


def split(
    table: SampleTable,
    identify: Callable[[SampleTable], SampleTable],
    data: Data,
    known: Known,
    answers: Answers = "labels",
    *,
    bare_classes: bool = False,
    filter_by_score: bool = False,
) -> Splits:
    """Both held-out splits are kept out of training, whichever is scored, so that either can be scored later.

    `identify` adds what the rows hold, once it is known which are in use. With `bare_classes`, a folder without splits
    may still have classes, and a test split is then drawn.
    """
    rules, doubt = known.rules, None
    if rules.weighs_names:
        table, has_splits = _declared(table, data, bare_classes)
    else:
        table, has_splits, doubt = earlier.declared(table, data, bare_classes)
    # Pairs can be scored alone, as a benchmark's are, by an encoder that is trained already.
    if not (table.declared == TRAIN).any() and (answers == "labels" or known.trains):
        raise MocoError(f"{data.root} has a held-out split but no train split. Name it in data.train_names.")
    table = identify(table)
    usable = table.declared.copy()
    usable[table.skipped] = NO_SPLIT
    train, validation, test = (np.flatnonzero(usable == one) for one in (TRAIN, VALIDATION, TEST))
    named_train = train  # a class is known even if all its samples are then left out
    labelled = table.labels is not None and bool((table.labels[train] >= 0).any())
    drew_test = bare_classes and labelled and not has_splits
    if drew_test:
        test = _draw(table, train, _DRAWN_TEST, rules)
        train = train[~among(train, test)]
    by_row = table.extras is not table.contents  # or else each content is a sample, and the rest of its row stays
    if by_row:
        train = _without_held_out(table, train, np.concatenate([validation, test]), rules)

    scored, name = test[:0], TEST
    if data.held_out == "test":
        scored = _with_answers(table, test, named_train, TEST, answers, data)
    drawn = drew_test and len(scored) > 0
    if not len(scored):
        scored, name = _with_answers(table, validation, named_train, VALIDATION, answers, data), VALIDATION
    if data.held_out == "validation" and not len(scored) and len(train) and (labelled or answers != "labels"):
        labels = table.labels if rules.unseen_classes else None
        if labels is not None and _mostly_unseen(labels, named_train, _with_labels(table, test, named_train)):
            scored = _draw_classes(labels, train)
            named_train = named_train[~np.isin(labels[named_train], labels[scored])]
        else:
            scored = _draw(table, train, _DRAWN_VALIDATION, rules)
        train, validation, drawn = train[~among(train, scored)], unique(validation, scored), True
        if by_row and rules.by_content:
            train = _without_held_out(table, train, scored, rules)
    unseen = _has_unseen_classes(table, named_train, scored, rules)
    if len(scored):
        size = counted(len(scored), table.noun)
        if unseen and table.labels is not None:
            size += f" in {len(unique(table.labels[scored])):,} classes"
        log.info("The %s split has %s%s.", SPLITS[name], size, ", a fixed draw" if drawn else "")

    if not rules.filters_first:
        train = _limited(train, data)
    if filter_by_score:
        train = _filtered(table, train, data)
    train = _limited(train, data)
    withhold = rules.withholds_negatives if by_row else rules.by_content
    withheld = _withheld(table, train, np.concatenate([validation, test]), withhold)
    if doubt:
        doubt(train)
    inventory = inventory_of(table, known)
    return Splits(table, inventory, train, validation, test, scored, SPLITS[name], drawn, withheld, unseen)


def _latest_tenth(users: np.ndarray, among_these: np.ndarray, skipping: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Of each user's choices, which lie before the latest tenth and which in it, after `skipping` so many tenths."""
    counts = np.bincount(users, among_these).astype(np.int64)
    later = counts.cumsum()[users] - among_these.cumsum()
    tenth = np.where(counts > 2, np.ceil(counts * _DRAWN_VALIDATION), 0)[users]
    past = among_these & (later >= (skipping + 1) * tenth)
    return past, among_these & ~past & (later >= skipping * tenth)


def split_by_time(table: SampleTable, users: np.ndarray, data: Data) -> tuple[Splits, np.ndarray]:
    """Unless the data names splits, each user's latest tenth is the test split, and the one before it validation.

    The table's contents are its choices, in order of their `users` and then of time. Also returns the rows that lie
    before the scored ones, whatever `data.limit` keeps of them.
    """
    keys, rows = table.contents.keys, table.contents.owners
    declared, name, drawn = table.declared[rows], data.held_out, True
    past = declared == TRAIN
    if not past.any():
        raise MocoError(f"{data.root} has a held-out split but no train split. Name it in data.train_names.")
    if past.all():
        past, latest = _latest_tenth(users, past, skipping=int(name == "validation"))
    elif name == "validation" and not (declared == VALIDATION).any():
        past, latest = _latest_tenth(users, past)
    else:
        name, drawn = name if (declared == TEST).any() else "validation", False
        latest = declared == SPLITS.index(name)
    # The past cannot be unseen, so a choice that repeats an earlier one leaves the score, not the training data.
    repeated = among(keys[latest], keys[past][among(keys[past], keys[latest])])
    scored, train = rows[latest][~repeated], rows[past]
    log.info("The %s split has %s.", name, counted(len(scored), "choice"))
    if repeated.any():
        log.warning("Left out of it: %s made earlier too.", counted(int(repeated.sum()), "choice"))
    validation, test = (scored, rows[:0]) if name == "validation" else (rows[:0], scored)
    inventory = Inventory.of(table, table.digests)
    return Splits(table, inventory, _limited(train, data), validation, test, scored, name, drawn), train
