"""The report's tables, with a line on what each column means, and the main table as TeX."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moco.runs.scores import known_scores
from moco.runs.summary import WORST
from moco.studies.naming import describe
from moco.studies.report.comparison import ORIGIN
from moco.studies.report.study import Arm, Change, Study
from moco.studies.verdicts import Verdict


class Measure(NamedTuple):
    title: str
    form: str
    meaning: str = ""


MEASURES = {
    "negatives": Measure(
        "mean negatives", ",.0f", "Samples that each query is told apart from in the loss. More is a harder task."
    ),
    "age": Measure(
        "mean age",
        ".1f",
        "Steps since the stored negatives were encoded. Lower is fresher. The refresh policies transport and moments "
        "correct them without encoding them again, so they do not lower it.",
    ),
    "spread": Measure(
        "mean spread", ".2g", "How far apart a batch's features lie, as 1 − cosine. Near 0 is collapse, which is bad."
    ),
    "encodings_per_sample": Measure(
        "encodings", ".2f", "Passes of the encoder for each training sample, refresh included. Lower is cheaper."
    ),
    "train_seconds": Measure("seconds", ",.1f", "Time in training steps, without evaluation. Lower is cheaper."),
    "drift": Measure(
        "drift", ".2g", "1 − cosine between a stored feature and the same input encoded now. Lower is fresher."
    ),
    "stored_spread": Measure(
        "stored spread",
        ".2g",
        "1 − cosine between different stored samples, encoded now. It is the scale for drift, which should be far "
        "below it.",
    ),
    "gradient_cosine": Measure(
        "gradient cosine",
        ".4f",
        "Agreement of the loss's gradients with stored and with fresh negatives. Higher is better. At 1, staleness "
        "does not change the gradient. At 0.9, it already turns it by 26°.",
    ),
    "hard_negative_recall": Measure(
        "hard negative recall",
        ".2f",
        "Share of a query's ten hardest negatives that the stored features still find. Higher is better, up to 1.",
    ),
    "steps": Measure("steps", ",.0f"),
    "batch_size": Measure("batch", ",.0f"),
    "samples_per_second": Measure("samples/s", ",.0f"),
    "peak_memory_mb": Measure("peak MB", ",.0f", "Peak of the GPU, or of the process on a CPU. Lower is cheaper."),
    "processes": Measure("processes", "g"),
}
_INTERVAL = "The mean over seeds and its 95% t interval, which is left out for one seed and for seeds that tie."
VERDICTS = (
    "The ± of a difference is a 95% interval that counts both the seeds and the limited size of the scored split. "
    f'"{Verdict.DIFFERENT.capitalize()}" also allows for the number of comparisons. '
    f'"{Verdict.WITHIN_NOISE.capitalize()}" does not mean equal.'
)
BEST = "★"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    meanings: dict[str, str] = field(default_factory=dict)  # of columns and signs
    arms: Sequence[Arm] = ()  # one for each row, which then links to its trials


def _name(arm: Arm) -> str:
    if arm.failed == len(arm.results):
        return f"{arm.number}{arm.name} (failed)"
    counts = {"failed": arm.failed, "collapsed": len(arm.by_seed("collapsed_at_step"))}
    notes = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    return arm.number + (f"{arm.name} ({notes})" if notes else arm.name)


def _mean_cell(arm: Arm, key: str) -> str:
    """The mean over seeds, and in brackets the worst single measurement of any of them."""
    if not arm.by_seed(key):
        return ""
    form, worst = MEASURES[key].form, arm.by_seed(f"{key}_worst").values()
    return f"{arm.mean(key):{form}} ({WORST[key](worst):{form}})" if worst else f"{arm.mean(key):{form}}"


def _estimates(arms: list[Arm], key: str) -> list[str]:
    return [str(arm.estimate(key) or "") for arm in arms]


def _table(arms: list[Arm], columns: dict[str, list[str]], keys: Sequence[str], meanings: dict[str, str]) -> Table:
    """`columns`, and then the means of `keys`. Columns that would be empty are left out."""
    columns, meanings = {"setting": list(map(_name, arms))} | columns, dict(meanings)
    for key in keys:
        title = f"{MEASURES[key].title} (worst)" if key in WORST else MEASURES[key].title
        columns[title] = [_mean_cell(arm, key) for arm in arms]
        meanings[title] = ("Over the whole run. " if title.startswith("mean ") else "") + MEASURES[key].meaning
    empty = {title for title, cells in columns.items() if not any(cells)}
    shown = {title: cells for title, cells in columns.items() if title not in empty}
    explained = {title: meaning for title, meaning in meanings.items() if meaning and title not in empty}
    return Table([*shown], [list(row) for row in zip(*shown.values())], explained, arms)


def summary_table(study: Study) -> Table:
    arms, metric = study.arms, study.metric
    columns, meanings = {}, {}
    if metric:
        title, untrained = study.score.label, f"{metric}_untrained"
        splits = {arm.split for arm in arms if arm.by_seed(untrained)}
        before = f"untrained ({splits.pop() if len(splits) == 1 else 'same split'})"
        best = [ranking[0] for ranking in study.rankings if len(ranking) > 1 and ranking[0].can_be_chosen]
        columns = {
            "data": [arm.data for arm in arms],
            "split": [arm.split for arm in arms],
            title: [f"{BEST} {cell}" if arm in best else cell for arm, cell in zip(arms, _estimates(arms, metric))],
            before: [f"{arm.mean(untrained):.2f}" if arm.by_seed(untrained) else "" for arm in arms],
            "trained (test)": _estimates(arms, f"test_{metric}"),
        }
        meanings = {
            title: f"At the end of training. {study.score.explanation}",
            "±": _INTERVAL if any("±" in cell for cell in columns[title] + columns["trained (test)"]) else "",
            BEST: "The best mean on validation." if best else "",
            before: "The score to its left, before training.",
            "trained (test)": "The final score on the test split, taken only for the setting that validation chose. "
            "It has other samples, so it cannot be compared with the scores to its left.",
        }
    if len(study.results) > 1:
        columns["runs"] = [f"{len(arm.finished)}/{len(arm.results)}" for arm in arms]
        meanings["runs"] = "How many of the setting's seeds have finished."
    return _table(arms, columns, ("negatives", "age", "spread", "encodings_per_sample", "train_seconds"), meanings)


def staleness_table(study: Study) -> Table:
    """Without rows if nothing was stored and measured."""
    arms = [arm for arm in study.arms if any(arm.by_seed(key) for key in ("stored_spread", *WORST))]
    return _table(arms, {}, ("drift", "stored_spread", "gradient_cosine", "hard_negative_recall"), {})


def settings_table(arms: list[Arm]) -> Table:
    """A row for each setting that differs. A baseline has none of training's."""
    rows = [[key, *(str(arm.values[key]) for arm in arms)] for key in arms[0].values if key != ORIGIN]
    return Table(["setting", *(arm.name for arm in arms)], rows)


def scores_table(arms: list[Arm]) -> Table:
    scores = known_scores()
    columns = {"scored on": [f"{arm.data} {arm.split}" for arm in arms]}
    columns |= {score.label: _estimates(arms, name) for name, score in scores.items()}
    return _table(arms, columns, (), {score.label: score.explanation for score in scores.values()})


def cost_table(arms: list[Arm]) -> Table:
    arms = [arm for arm in arms if not arm.is_baseline]
    devices = [", ".join(sorted(set(map(str, arm.by_seed("device").values())))) for arm in arms]
    keys = "steps", "batch_size", "train_seconds", "samples_per_second", "peak_memory_mb", "processes"
    return _table(arms, {"device": devices}, keys, {})


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _change_row(study: Study, change: Change) -> list[str]:
    before, after = change.before, change.after
    gap = study.difference(after, before)
    moved = [f"{name} {_rounded(old)} → {_rounded(new)}" for name, (old, new) in change.side_effects().items()]
    if before.uses_labels != after.uses_labels:
        moved.append("use of labels")
    return [
        f"{describe({change.key: before.values[change.key]})} → {after.values[change.key]}",
        f"{gap:+}",
        "identical runs" if change.had_no_effect(study.metric) else gap.verdict,
        describe(before.without(change.key)),
        ", ".join(moved),
    ]


def changes_table(study: Study) -> Table:
    if not study.changes:
        return Table([], [])
    where = " and ".join(dict.fromkeys(change.before.scored_on for change in study.changes))
    header = ["change", f"{study.score.title}, {where}", "verdict", "with", "also changed"]
    meanings = {"also changed": "Other things that moved with the change, and could be the cause of the difference."}
    columns = zip(header, *(_change_row(study, change) for change in study.changes))
    shown, *rows = zip(*(column for column in columns if any(column[1:])))
    return Table(shown, rows, meanings if "also changed" in shown else {})


_TEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
    | {"±": r"$\pm$", "−": "$-$", "…": r"\dots{}", "[": "{[}", "*": "{*}"}  # after \\, these two begin an argument
)
_WIDEST_NAME = 28  # characters; the column of longer names wraps


def _tex(text: str) -> str:
    line = " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())
    return re.sub("-(?=-)", "-{}", line.translate(_TEX))  # or two hyphens become a dash


def _tex_cell(cell: str) -> str:
    return rf"\textbf{{{_tex(cell.removeprefix(BEST))}}}" if cell.startswith(BEST) else _tex(cell)


def _tex_lines(table: Table, caption: str) -> Iterator[str]:
    wraps = max(len(row[0]) for row in table.rows) > _WIDEST_NAME
    first = r"p{0.24\linewidth}" if wraps else "l"
    titles = [r"\\".join(map(_tex, textwrap.wrap(title, 10, break_long_words=False))) for title in table.header]
    yield r"% Written by moco report. It needs \usepackage{booktabs}."
    yield r"\begin{table*}[t]"
    yield rf"\caption{{{_tex(caption)}}}"
    yield r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{3pt}"
    yield rf"\begin{{tabular}}{{@{{}}{first}{'r' * (len(titles) - 1)}@{{}}}}"
    yield r"\toprule"
    yield " & ".join(rf"\shortstack[r]{{{title}}}" for title in titles) + r" \\"
    yield r"\midrule"
    for name, *cells in table.rows:
        label = rf"\raggedright {_tex(name)}" if wraps else _tex(name)
        yield " & ".join([label, *map(_tex_cell, cells)]) + r" \tabularnewline"
    yield r"\bottomrule"
    yield r"\end{tabular}"
    yield r"\end{table*}"


def as_tex(table: Table, introduction: Sequence[str]) -> str:
    """For a paper: the caption says what was trained, and a split that all rows share needs no column."""
    notes = [f"{sign}: {table.meanings[key]}" for key, sign in (("±", "±"), (BEST, "Bold")) if key in table.meanings]
    columns = list(zip(table.header, *table.rows))
    header, *rows = zip(*(column for column in columns if column[0] != "split" or len(set(column[1:]) - {""}) > 1))
    return "\n".join(_tex_lines(Table(header, rows), " ".join([*introduction, *notes]))) + "\n"
