"""The report's tables, as text."""

from moco.report.changes import Change, changes
from moco.report.compare import Arm, difference, ranked
from moco.sweep.plan import describe

Table = tuple[list[str], list[list[str]]]  # the header and the rows


def summary_table(arms: list[Arm], metric: str | None) -> Table:
    columns = {
        "untrained": (f"{metric}_untrained", "{:.2f}"),
        "negatives": ("negatives", "{:,.0f}"),
        "age": ("age", "{:.1f}"),
        "drift": ("drift", "{:.2g}"),
        "spread": ("stored_spread", "{:.2f}"),
        "encodings": ("encodings_per_sample", "{:.2f}"),
        "seconds": ("train_seconds", "{:.0f}"),
    }
    shown = {title: form for title, form in columns.items() if any(arm.estimate(form[0]) for arm in arms)}
    rows = []
    for arm in ranked(arms, metric):
        means = [form.format(e.mean) if (e := arm.estimate(key)) else "" for key, form in shown.values()]
        score = [str(arm.estimate(metric) or "")] if metric else []
        rows.append([arm.name, *score, f"{len(arm.by_seed('steps'))}/{len(arm.results)}", *means])
    return ["setting", *([metric] if metric else []), "runs", *shown], rows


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
        "+" * (gap.mean > 0) + str(gap),
        "identical runs" if change.is_idle(metric) else gap.verdict,
        ", ".join(moved),
    ]


def changes_table(arms: list[Arm], metric: str) -> Table:
    header = ["change", "with", metric, "verdict", "also changed"]
    return header, [_change_row(change, metric) for change in changes(arms, metric)]
