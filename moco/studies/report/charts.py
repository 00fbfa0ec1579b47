"""The kinds of chart that the report draws, each a paper's column wide and with the numbers behind it."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from moco.runs.folder import Row
from moco.studies.naming import describe
from moco.studies.report.compare import Arm, Estimate

STYLE: Any = {
    "font.size": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 7,
    "legend.handlelength": 2.6,
    "legend.columnspacing": 1,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.2,
    "text.parse_math": False,
    "svg.hashsalt": "moco",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
# Okabe and Ito's, without the yellow. Dashes and markers differ too, for print in grey and for more series.
_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_DASHES, _MARKERS = ["-", "--", "-.", (0, (3, 1, 1, 1, 1, 1))], "os^Dv"
_SINGLE_RUNS: Any = {"linestyle": "", "marker": "x", "markeredgewidth": 0.6, "alpha": 0.6}
_FROM_ZERO = ("same_class_share", "spread", "train_seconds", "peak_memory_mb")  # or noise would fill the plot
_WIDTH, _HEIGHT = 3.25, 2.2  # inches: a column of CVPR's or ICML's page
_LEGEND_WIDTH, _NAMED_CLASSES = 56, 10  # characters
_UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
Points = Callable[[Row], Iterable[tuple[float, float]]]  # what a row of metrics adds to a curve


def _axes(height: float = _HEIGHT) -> Axes:
    return Figure((_WIDTH, height), layout="constrained").subplots()


@dataclass
class Chart:
    axes: Axes = field(default_factory=_axes)
    table: list[Row] = field(default_factory=list)  # a row for each point

    def note(self, series: str, x: Mapping[str, Any], seeds: Mapping[int, float], low: Any, high: Any) -> None:
        spread = {"mean": fmean(seeds.values()), "low": low, "high": high}
        self.table.append({"series": series, **x, **spread, **{f"seed {seed}": y for seed, y in seeds.items()}})

    def finished(self, arms: Sequence[Arm] = ()) -> "Chart":
        """A lone series needs a legend only where it is one of several runs."""
        figure = self.axes.figure
        assert isinstance(figure, Figure)
        lines, names = self.axes.get_legend_handles_labels()
        if len(names) > 1 or (names and arms and arms[0].results[0].origin):
            columns = max(
                1, min(4, _LEGEND_WIDTH // (7 + max(len(line) for one in names for line in one.splitlines())))
            )
            figure.legend(lines, names, loc="outside lower center", ncols=columns)
            figure.set_figheight(figure.get_figheight() + 0.15 * sum(one.count("\n") + 1 for one in names) / columns)
        return self

    def render(self, kind: str) -> bytes:
        figure, file = self.axes.figure, io.BytesIO()
        assert isinstance(figure, Figure)
        with mpl.rc_context(STYLE):
            figure.savefig(file, format=kind, metadata=_UNDATED[kind])
        figure.set_layout_engine(None)  # laying out takes most of the time, and holds for the next format
        return file.getvalue()


def pen_for(index: int, **changes: Any) -> dict[str, Any]:
    return {
        "color": _COLOURS[index % len(_COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    } | changes


def _legend(name: str) -> str:
    """A name that starts with an underscore would be left out."""
    return " " * name.startswith("_") + textwrap.fill(name, _LEGEND_WIDTH - 8)


def _include_zero(axes: Axes, measure: str) -> None:
    if measure in _FROM_ZERO:
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])


def _log_ticks(axes: Axes, values: list[float]) -> None:
    axes.set_xscale("log")
    shown = sorted(set(values))[:: 1 + len(set(values)) // 8]
    axes.set_xticks(shown, [f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in shown])
    axes.xaxis.set_minor_locator(NullLocator())


def _numeric_key(arms: list[Arm]) -> str | None:
    """The swept key that can be an axis: the queue size if it is swept. Runs from anywhere must differ in it alone."""
    varied = [key for key in arms[0].values if len({repr(arm.values[key]) for arm in arms}) > 1] if arms else []
    keys = [key for key in varied if all(type(arm.values[key]) in (int, float) for arm in arms)]
    if not keys or (arms[0].results[0].origin and len(varied) > 1):
        return None
    return "queue.size" if "queue.size" in keys else keys[0]


def _estimate(chart: Chart, series: str, x: Mapping[str, Any], seeds: Mapping[int, float]) -> tuple[float, float]:
    """Notes a point, and gives its mean and margin."""
    estimate = Estimate.of(list(seeds.values()))
    mean, margin = estimate.mean, estimate.margin
    chart.note(series, x, seeds, *((None, None) if margin is None else (mean - margin, mean + margin)))
    return mean, margin or 0


def _level(chart: Chart, arm: Arm, measure: str, index: int) -> None:
    """A baseline, across the whole plot."""
    if seeds := arm.by_seed(measure):
        level, _ = _estimate(chart, arm.name, {}, seeds)
        chart.axes.axhline(level, label=_legend(arm.name), **pen_for(index, marker="", linestyle=":"))


def _against_number(arms: list[Arm], key: str, measure: str, label: str) -> Chart:
    chart, series, trained = Chart(), defaultdict(list), [arm for arm in arms if not arm.is_baseline]
    axes, places = chart.axes, sorted({arm.values[key] for arm in trained})
    logarithmic = places[0] > 0 and places[-1] / places[0] > 8
    for arm in sorted(trained, key=lambda arm: arm.values[key]):
        rest = "" if arm.results[0].origin else describe(arm.without(key))
        series[(rest or "trained") + " (uses labels)" * arm.uses_labels].append(arm)
    for index, (name, members) in enumerate(series.items()):
        points = [(arm.values[key], seeds) for arm in members if (seeds := arm.by_seed(measure))]
        shift = 0.05 * (index - (len(series) - 1) / 2)  # keeps the bars of different series apart
        x = [value * (1 + shift) if logarithmic else places.index(value) + shift for value, _ in points]
        found = [_estimate(chart, name, {key: value}, seeds) for value, seeds in points]
        means, margins = [mean for mean, _ in found], [margin for _, margin in found]
        axes.errorbar(x, means, margins, capsize=2, label=_legend(name), **pen_for(index))
        for place, (_, seeds) in zip(x, points):
            axes.plot([place] * len(seeds), list(seeds.values()), color=pen_for(index)["color"], **_SINGLE_RUNS)
    for index, arm in enumerate((arm for arm in arms if arm.is_baseline), len(series)):
        _level(chart, arm, measure, index)
    if logarithmic:
        _log_ticks(axes, places)
    else:
        axes.set_xticks(range(len(places)), [f"{place:g}" for place in places])
    _include_zero(axes, measure)
    axes.set(xlabel="Queue size K" if key == "queue.size" else key, ylabel=label)
    return chart


def _against_names(arms: list[Arm], measure: str, label: str) -> Chart:
    shown = [arm for arm in arms if arm.by_seed(measure) or not arm.is_baseline]
    names = [textwrap.fill(arm.name, 28, break_on_hyphens=False) for arm in shown]
    chart = Chart(_axes(0.7 + len(names) * (0.1 + 0.11 * max(name.count("\n") + 1 for name in names))))
    for row, arm in enumerate(shown):
        if seeds := arm.by_seed(measure):
            (mean, margin), pen = _estimate(chart, arm.name, {}, seeds), pen_for(arm.place)
            chart.axes.errorbar(mean, row, xerr=margin, fmt=pen["marker"], capsize=2, color=pen["color"])
            chart.axes.plot(list(seeds.values()), [row] * len(seeds), color=pen["color"], **_SINGLE_RUNS)
    chart.axes.set_yticks(range(len(names)), names, fontsize=6.5)
    chart.axes.xaxis.set_major_locator(MaxNLocator(4))
    chart.axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.5))
    return chart


def comparison(arms: list[Arm], measure: str, label: str) -> Chart | None:
    if len(arms[0].results) == len(arms) == 1 or not any(arm.estimate(measure) for arm in arms):
        return None
    key = _numeric_key([arm for arm in arms if not arm.is_baseline])
    return (_against_number(arms, key, measure, label) if key else _against_names(arms, measure, label)).finished()


def _band(chart: Chart, arm: Arm, name: str, axis: str, points: Points, pen: Mapping[str, Any]) -> list[float]:
    """The mean over seeds, in a band from the lowest of them to the highest. Gives the places drawn."""
    found: dict[float, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in arm.results:
        for place, value in (point for row in result.rows for point in points(row)):
            found[place][result.config.seed if result.config else 0].append(value)
    x, first = sorted(found), len(chart.table)
    for place in x:
        seeds = {seed: fmean(values) for seed, values in found[place].items()}
        chart.note(name, {axis: place}, seeds, min(seeds.values()), max(seeds.values()))
    means, low, high = ([row[column] for row in chart.table[first:]] for column in ("mean", "low", "high"))
    if x:
        chart.axes.plot(x, means, **{"label": _legend(name), "markevery": 1 + len(x) // 8, **pen})
    if low != high:
        chart.axes.fill_between(x, low, high, color=pen["color"], alpha=0.18, linewidth=0)
    return x


def curves(arms: list[Arm], measure: str, label: str, reference: str | None = None, scale: float = 1) -> Chart | None:
    def by_step(name: str) -> Points:
        return lambda row: [(row["step"], scale * row[name])] if name in row else []

    if not any(measure in row for arm in arms if not arm.is_baseline for result in arm.results for row in result.rows):
        return None
    chart = Chart()
    for arm in arms:
        if arm.is_baseline:
            _level(chart, arm, measure, arm.place)
        elif _band(chart, arm, arm.name, "step", by_step(measure), pen_for(arm.place)) and reference:
            dotted = pen_for(arm.place, linestyle=":", linewidth=0.8, marker="", label=None)
            _band(chart, arm, f"{arm.name}, {reference}", "step", by_step(reference), dotted)
    _include_zero(chart.axes, measure)
    chart.axes.set(xlabel="Step", ylabel=label)
    chart.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart.finished(arms)


def by_age(arms: list[Arm], prefix: str, label: str) -> Chart | None:
    def points(row: Row) -> list[tuple[float, float]]:
        return [(max(1, int(name.removeprefix(prefix))), y) for name, y in row.items() if name.startswith(prefix)]

    chart = Chart()
    ages = [age for arm in arms for age in _band(chart, arm, arm.name, "age", points, pen_for(arm.place))]
    if not ages:
        return None
    _log_ticks(chart.axes, ages)
    chart.axes.set_yscale("symlog", linthresh=1e-4, linscale=0.5)  # drift spans decades, and may be exactly 0
    chart.axes.yaxis.set_major_formatter("{x:g}")
    chart.axes.set(xlabel="Age in steps (up to)", ylabel=label, ylim=(0, 2))
    return chart.finished(arms)


def scatter(points: list[list[Any]], classes: list[str]) -> Chart:
    chart = Chart(_axes(2.8), [{"class": classes[label], "x": x, "y": y} for x, y, label in points])
    labels = sorted({label for _, _, label in points})
    for index, label in enumerate(labels):
        x, y, _ = zip(*(point for point in points if point[2] == label))
        name = f" {textwrap.shorten(classes[label], 24)}" if len(labels) <= _NAMED_CLASSES else None
        chart.axes.plot(x, y, markersize=2, markeredgewidth=0, label=name, **pen_for(index, linestyle=""))
    chart.axes.set_axis_off()
    return chart.finished()
