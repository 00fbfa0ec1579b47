"""The kinds of chart that the report draws, each as SVG."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from moco.studies.report.compare import Arm

STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
    "text.parse_math": False,
    "svg.hashsalt": "moco",
}
_COLOURS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#8c6d31",
    "#7f7f7f",
    "#6a3d9a",
]
_DASHES = ["-", "--", ":", "-."]
_SINGLE_RUNS: Any = {"linestyle": "", "marker": "x", "markeredgewidth": 0.7, "alpha": 0.6}
_FROM_ZERO = ("same_class_share", "spread", "train_seconds", "peak_memory_mb")  # or noise would fill the plot
_WIDTH, _HEIGHT = 4.6, 2.9  # inches


def _axes(height: float = _HEIGHT) -> Axes:
    return Figure((_WIDTH, height), layout="constrained").subplots()


def _svg(axes: Axes) -> bytes:
    figure, image = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    lines, names = axes.get_legend_handles_labels()
    if len(names) > 1:
        columns = max(1, min(4, 72 // (6 + max(len(line) for name in names for line in name.splitlines()))))
        figure.legend(lines, names, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.17 * sum(name.count("\n") + 1 for name in names) / columns)
    figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def _pen(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index // len(_COLOURS) % len(_DASHES)]}


def _include_zero(axes: Axes, measure: str) -> None:
    if measure in _FROM_ZERO:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _log_ticks(axes: Axes, values: list[float]) -> None:
    axes.set_xscale("log")
    shown = sorted(set(values))[:: 1 + len(set(values)) // 10]
    axes.set_xticks(shown, [f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in shown])
    axes.xaxis.set_minor_locator(NullLocator())


def _numeric_key(arms: list[Arm]) -> str | None:
    """The swept key that can be an axis: the queue size if it is swept."""
    keys = [key for key in arms[0].values if all(type(arm.values[key]) in (int, float) for arm in arms)]
    return "queue.size" if "queue.size" in keys else next(iter(keys), None)


def _against_number(arms: list[Arm], key: str, measure: str, label: str, scale: float) -> Axes:
    axes, series = _axes(), defaultdict(list)
    places = sorted({arm.values[key] for arm in arms})
    logarithmic = places[0] > 0 and places[-1] / places[0] > 8
    for arm in sorted(arms, key=lambda arm: arm.values[key]):
        series[Arm(arm.without(key), arm.results).name].append(arm)
    for index, (name, members) in enumerate(series.items()):
        points = [(arm, e) for arm in members if (e := arm.estimate(measure))]
        shift = 0.05 * (index - (len(series) - 1) / 2)  # keeps the bars of different series apart
        x = [a.values[key] * (1 + shift) if logarithmic else places.index(a.values[key]) + shift for a, _ in points]
        means, margins = [scale * e.mean for _, e in points], [scale * (e.margin or 0) for _, e in points]
        axes.errorbar(x, means, margins, marker="o", capsize=3, label=textwrap.fill(name, 56), **_pen(index))
        for place, (arm, _) in zip(x, points):
            seeds = [scale * value for value in arm.by_seed(measure).values()]
            axes.plot([place] * len(seeds), seeds, color=_pen(index)["color"], **_SINGLE_RUNS)
    if logarithmic:
        _log_ticks(axes, places)
    else:
        axes.set_xticks(range(len(places)), [f"{place:g}" for place in places])
    _include_zero(axes, measure)
    axes.set(xlabel="Queue size K" if key == "queue.size" else key, ylabel=label)
    return axes


def _against_names(arms: list[Arm], measure: str, label: str, scale: float) -> Axes:
    names = [textwrap.fill(arm.name, 36, break_on_hyphens=False) for arm in arms]
    axes = _axes(0.8 + len(arms) * (0.12 + 0.125 * max(name.count("\n") + 1 for name in names)))
    for index, arm in enumerate(arms):
        if estimate := arm.estimate(measure):
            colour, seeds = _pen(index)["color"], [scale * value for value in arm.by_seed(measure).values()]
            axes.errorbar(
                scale * estimate.mean, index, xerr=scale * (estimate.margin or 0), fmt="o", capsize=3, color=colour
            )
            axes.plot(seeds, [index] * len(seeds), color=colour, **_SINGLE_RUNS)
    axes.set_yticks(range(len(arms)), names, fontsize=7.5)
    axes.set(xlabel=label, ylim=(len(arms) - 0.5, -0.5))
    return axes


def comparison(arms: list[Arm], measure: str, label: str, scale: float = 1) -> bytes | None:
    if len(arms[0].results) == len(arms) == 1 or not any(arm.estimate(measure) for arm in arms):
        return None
    key = _numeric_key(arms)
    return _svg(
        _against_number(arms, key, measure, label, scale) if key else _against_names(arms, measure, label, scale)
    )


def _means(points: Iterator[tuple[int, float]]) -> tuple[list[int], list[float]]:
    grouped = defaultdict(list)
    for x, y in points:
        grouped[x].append(y)
    return sorted(grouped), [fmean(grouped[x]) for x in sorted(grouped)]


def curves(arms: list[Arm], measure: str, label: str, reference: str | None = None, scale: float = 1) -> bytes | None:
    axes = _axes()
    for index, arm in enumerate(arms):
        rows = [row for result in arm.results for row in result.rows]
        x, y = _means((row["step"], scale * row[measure]) for row in rows if measure in row)
        if x:
            axes.plot(x, y, marker="o" if len(x) < 16 else "", label=textwrap.fill(arm.name, 56), **_pen(index))
        if x and reference:
            levels = _means((row["step"], row[reference]) for row in rows if reference in row)
            axes.plot(*levels, ":", linewidth=0.9, color=_pen(index)["color"])
    _include_zero(axes, measure)
    axes.set(xlabel="Step", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _svg(axes) if axes.lines else None


def by_age(arms: list[Arm], prefix: str, label: str) -> bytes | None:
    axes = _axes()
    ages: list[float] = []
    for index, arm in enumerate(arms):
        cells = (cell for result in arm.results for row in result.rows for cell in row.items())
        x, y = _means(
            (max(1, int(name.removeprefix(prefix))), value) for name, value in cells if name.startswith(prefix)
        )
        if x:
            axes.plot(x, y, marker="o", label=textwrap.fill(arm.name, 56), **_pen(index))
            ages += x
    if not ages:
        return None
    _log_ticks(axes, ages)
    axes.set_yscale("symlog", linthresh=1e-4, linscale=0.5)  # drift spans decades, and may be exactly 0
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="Age in steps (up to)", ylabel=label, ylim=(0, 2))
    return _svg(axes)


def scatter(points: list[list[Any]], classes: list[str]) -> bytes:
    axes = _axes(3.8)
    labels = sorted({label for _, _, label in points})
    for index, label in enumerate(labels):
        x, y, _ = zip(*(point for point in points if point[2] == label))
        name = f" {textwrap.shorten(classes[label], 24)}" if len(labels) <= len(_COLOURS) else None
        axes.plot(x, y, ".", markersize=3, color=_pen(index)["color"], label=name)
    axes.set_axis_off()
    return _svg(axes)
