"""The report's tables, as text."""

from moco.runs.summary import WORST
from moco.studies.naming import describe, quality
from moco.studies.report.changes import Change, changes
from moco.studies.report.compare import Arm, difference, ranked, splits
from moco.studies.report.gathering import ORIGIN

Table = tuple[list[str], list[list[str]]]  # the header and the rows


def _cell(arm: Arm, key: str, form: str) -> str:
    """The mean over seeds, and in brackets the worst single measurement of any of them."""
    estimate, worst = arm.estimate(key), arm.by_seed(f"{key}_worst").values()
    mean = form.format(estimate.mean) if estimate else ""
    return f"{mean} ({form.format(WORST[key](worst))})" if worst else mean


def _means(arms: list[Arm], columns: dict[str, tuple[str, str]]) -> Table:
    """`columns` gives each title its summary key and format. Those that no arm has are left out."""
    shown = {title: column for title, column in columns.items() if any(arm.by_seed(column[0]) for arm in arms)}
    return [*shown], [[_cell(arm, *column) for column in shown.values()] for arm in arms]


def _name(arm: Arm) -> str:
    collapsed = len(arm.by_seed("collapsed_at_step"))
    return f"{arm.name} ({collapsed} collapsed)" if collapsed else arm.name


def summary_table(arms: list[Arm], metric: str | None) -> Table:
    columns = {
        "untrained": (f"{metric}_untrained", "{:.2f}"),
        "negatives": ("negatives", "{:,.0f}"),
        "age": ("age", "{:.1f}"),
        "spread": ("spread", "{:.2g}"),
        "encodings": ("encodings_per_sample", "{:.2f}"),
        "seconds": ("train_seconds", "{:.0f}"),
    }
    arms = ranked(arms, metric)
    titles, means = _means(arms, columns)
    scores = {}
    if metric:
        scores = {"split": [arm.split for arm in arms], metric: [str(arm.estimate(metric) or "") for arm in arms]}
        if arms[0].data:
            scores = {"data": [arm.data for arm in arms]} | scores
        if any(tested := [str(arm.estimate(f"test_{metric}") or "") for arm in arms]):
            scores[f"test {metric}"] = tested
    rows = [
        [_name(arm), *scored, f"{len(arm.by_seed('steps'))}/{len(arm.results)}", *cells]
        for arm, cells, *scored in zip(arms, means, *scores.values())
    ]
    return ["setting", *scores, "runs", *titles], rows


def staleness_table(arms: list[Arm], metric: str | None) -> Table:
    """Without rows if nothing was stored and measured."""
    columns = {
        "drift (worst)": ("drift", "{:.2g}"),
        "stored spread": ("stored_spread", "{:.2g}"),
        "gradient cosine (worst)": ("gradient_cosine", "{:.4f}"),
        "hard negative recall (worst)": ("hard_negative_recall", "{:.2f}"),
    }
    arms = ranked(arms, metric)
    titles, means = _means(arms, columns)
    return ["on training data", *titles], [[_name(arm), *cells] for arm, cells in zip(arms, means) if any(cells)]


def settings_table(arms: list[Arm]) -> Table:
    """A row for each setting that differs. A baseline has none of training's."""
    rows = [[key, *(str(arm.values[key]) for arm in arms)] for key in arms[0].values if key != ORIGIN]
    return ["setting", *(arm.name for arm in arms)], rows


def scores_table(arms: list[Arm]) -> Table:
    names = [name for name in quality() if any(arm.by_seed(name) for arm in arms)]
    rows = [[arm.name, f"{arm.data} {arm.split}", *(str(arm.estimate(name) or "") for name in names)] for arm in arms]
    return ["setting", "scored on", *names], rows


def cost_table(arms: list[Arm]) -> Table:
    columns = {
        "steps": ("steps", "{:,.0f}"),
        "batch": ("batch_size", "{:,.0f}"),
        "training seconds": ("train_seconds", "{:,.0f}"),
        "samples/s": ("samples_per_second", "{:,.0f}"),
        "peak MB": ("peak_memory_mb", "{:,.0f}"),
        "processes": ("processes", "{:g}"),
    }
    arms = [arm for arm in arms if not arm.is_baseline]
    titles, means = _means(arms, columns)
    devices = [", ".join(sorted(set(map(str, arm.by_seed("device").values())))) for arm in arms]
    return ["setting", *titles, "device"], [[arm.name, *cells, on] for arm, cells, on in zip(arms, means, devices)]


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _change_row(change: Change, metric: str) -> list[str]:
    before, after = change.before, change.after
    gap = difference(after, before, metric)
    moved = [f"{name} {_rounded(old)} → {_rounded(new)}" for name, (old, new) in change.side_effects().items()]
    if before.uses_labels != after.uses_labels:
        moved.append("use of labels")
    return [
        f"{describe({change.key: before.values[change.key]})} → {after.values[change.key]}",
        describe(before.without(change.key)),
        gap.signed,
        "identical runs" if change.is_idle(metric) else gap.verdict,
        ", ".join(moved),
    ]


def changes_table(arms: list[Arm], metric: str) -> Table:
    header = ["change", "with", f"{metric}, {splits(arms)}", "verdict", "also changed"]
    return header, [_change_row(change, metric) for change in changes(arms, metric)]
