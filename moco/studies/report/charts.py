"""The kinds of chart that the report draws, each a paper's column wide and with the numbers behind it."""

import io
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from moco.runs.folder import Row
from moco.studies.naming import describe, short_names
from moco.studies.report.results import Result
from moco.studies.report.study import Arm, is_number
from moco.studies.verdicts import Estimate

STYLE: Any = {
    "font.size": 7.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 6.5,
    "legend.handlelength": 2.2,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1,
    "legend.labelspacing": 0.3,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.2,
    "text.parse_math": False,
    "svg.hashsalt": "moco",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
# Okabe and Ito's, without the yellow. Dashes and markers differ too, for print in grey and for more series.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
_DASHES, _MARKERS = ["-", "--", "-.", (0, (3, 1, 1, 1, 1, 1))], "os^Dv"
_SINGLE_RUNS: Any = {"linestyle": "", "marker": "x", "markeredgewidth": 0.6, "alpha": 0.6}
_WIDTH, _HEIGHT = 3.25, 2.2  # inches: a column of CVPR's or ICML's page
_NAMED_CLASSES, _DRIFT_STEPS, _MOST_ROWS = 10, 4, 40
_TICK_CHARACTERS = 43  # this many no longer fit along an axis
_UNDATED = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}}
_DRIFT = "drift_at_age/"
Points = Callable[[Row], Iterable[tuple[float, float]]]  # what a row of metrics adds to a curve


class Axis(NamedTuple):
    """The axis of a measure, which never runs beyond the values that are possible."""

    measure: str
    label: str
    from_zero: bool = False  # for amounts, whose noise would otherwise fill the plot
    possible: tuple[float, float] = (-float("inf"), float("inf"))
    scale: float = 1
    margin: float = 0  # the axis reaches this far either way from its middle, or noise would fill the plot

    def limits(self, drawn: tuple[float, float]) -> tuple[float, float]:
        low, high = (0, 1.1 * drawn[1]) if self.from_zero else drawn
        if high - low < 2 * self.margin:
            low, high = fmean(drawn) - self.margin, fmean(drawn) + self.margin
        return max(low, self.possible[0]), min(high, self.possible[1])


def _wrapped(name: str, width: int) -> str:
    return textwrap.fill(name, width, break_long_words=False, break_on_hyphens=False)


class Chart:
    def __init__(self, height: float = _HEIGHT) -> None:
        self.figure = Figure((_WIDTH, height), layout="constrained")
        self.axes = self.figure.subplots()
        self.table: list[Row] = []  # a row for each point

    def note(self, series: str, x: Mapping[str, Any], seeds: Mapping[int, float], low: Any, high: Any) -> None:
        spread = {"mean": fmean(seeds.values()), "low": low, "high": high}
        self.table.append({"series": series, **x, **spread, **{f"seed {seed}": y for seed, y in seeds.items()}})

    def note_estimate(self, series: str, x: Mapping[str, Any], seeds: Mapping[int, float]) -> tuple[float, float]:
        """Returns the point's mean and margin."""
        estimate = Estimate.over_seeds(list(seeds.values()))
        mean, margin = estimate.mean, estimate.margin
        self.note(series, x, seeds, *((None, None) if margin is None else (mean - margin, mean + margin)))
        return mean, margin or 0

    def finished(self, name_a_lone_series: bool = False) -> "Chart":
        """Adds the legend, in as many columns as fit."""
        lines, names = self.axes.get_legend_handles_labels()
        names = [_wrapped(name, 21 if len(names) > 4 else 42) for name in names]  # many go into two columns
        if len(names) > 1 or (names and name_a_lone_series):
            for columns in (5, 4, 3, 2, 1):
                self.figure.legends.clear()
                legend = self.figure.legend(lines, names, loc="outside lower center", ncols=columns)
                box = legend.get_window_extent()
                if box.width / self.figure.dpi < _WIDTH - 0.05:
                    break
            self.figure.set_figheight(self.figure.get_figheight() + box.height / self.figure.dpi)
        return self

    def render(self, kind: str) -> bytes:
        file = io.BytesIO()
        with mpl.rc_context(STYLE):
            self.figure.savefig(file, format=kind, metadata=_UNDATED[kind])
        self.figure.set_layout_engine(None)  # laying out takes most of the time, and holds for the next format
        return file.getvalue()


def pen_for(index: int, **changes: Any) -> dict[str, Any]:
    return {
        "color": COLOURS[index % len(COLOURS)],
        "linestyle": _DASHES[index % len(_DASHES)],
        "marker": _MARKERS[index % len(_MARKERS)],
    } | changes


def _label(name: str) -> str:
    """Matplotlib leaves a name that starts with an underscore out of the legend."""
    return f" {name}" if name.startswith("_") else name


def _set_ticks(chart: Chart, places: Sequence[float], values: Sequence[float]) -> None:
    labels = [f"{value:,}" if isinstance(value, int) else f"{value:g}" for value in values]
    every = 1 + max(len(labels) // 8, len(labels) * (1 + max(map(len, labels))) // _TICK_CHARACTERS)
    chart.axes.set_xticks(places[::every], labels[::every])
    chart.axes.xaxis.set_minor_locator(NullLocator())


def _is_logarithmic(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) / min(values) > 8


def _level(chart: Chart, arm: Arm, measure: str, index: int) -> None:
    """A baseline, across the whole plot."""
    if seeds := arm.by_seed(measure):
        level, _ = chart.note_estimate(arm.name, {}, seeds)
        chart.axes.axhline(level, label=_label(arm.legend), **pen_for(index, marker="", linestyle=":"))


def _key_label(key: str) -> str:
    return "Queue size K" if key == "queue.size" else key


def numeric_keys(arms: list[Arm]) -> list[str]:
    """The swept keys that can be an axis, the queue size first."""
    keys = [key for key in arms[0].values if all(is_number(arm.values[key]) for arm in arms)] if arms else []
    varied = [key for key in keys if len({arm.values[key] for arm in arms}) > 1]
    return sorted(varied, key=lambda key: key != "queue.size")


def _series(arms: list[Arm], key: str) -> dict[str, list[Arm]]:
    """Arms that differ in `key` alone, each line in ascending order."""
    series = defaultdict(list)
    for arm in sorted(arms, key=lambda arm: arm.values[key]):
        name = describe(arm.without(key)) or "trained"
        series[f"{name} (uses labels)" if arm.uses_labels else name].append(arm)
    return series


def _against_number(arms: list[Arm], key: str, axis: Axis) -> Chart:
    chart, trained = Chart(), [arm for arm in arms if not arm.is_baseline]
    values, series = sorted({arm.values[key] for arm in trained}), _series(trained, key)
    logarithmic = _is_logarithmic(values)
    for index, ((name, members), legend) in enumerate(zip(series.items(), short_names(list(series)))):
        points = {arm.values[key]: arm.by_seed(axis.measure) for arm in members}
        shift = 0.05 * (index - (len(series) - 1) / 2)  # keeps the bars of different series apart
        x = [value * (1 + shift) if logarithmic else values.index(value) + shift for value in points]
        found = [chart.note_estimate(name, {key: value}, seeds) for value, seeds in points.items()]
        means, margins = [mean for mean, _ in found], [margin for _, margin in found]
        lone = len(series) == 1  # its points then look as their settings do in the other plots
        line = {"color": "#777777"} if lone else pen_for(index)
        chart.axes.errorbar(x, means, margins if any(margins) else None, capsize=2, label=_label(legend), **line)
        for arm, place, mean, seeds in zip(members, x, means, points.values()):
            pen = pen_for(arm.place if lone else index, linestyle="")
            chart.axes.plot(place, mean, zorder=3, **pen)
            chart.axes.plot([place] * len(seeds), list(seeds.values()), color=pen["color"], **_SINGLE_RUNS)
    for index, arm in enumerate((arm for arm in arms if arm.is_baseline), len(series)):
        _level(chart, arm, axis.measure, arm.place if len(series) == 1 else index)
    if logarithmic:
        chart.axes.set_xscale("log")
    _set_ticks(chart, values if logarithmic else range(len(values)), values)
    even = len({round(high - low, 9) for low, high in pairwise(values)}) == 1
    scale = " (log scale)" if logarithmic else "" if even else " (not to scale)"
    chart.axes.set(xlabel=_key_label(key) + scale, ylabel=axis.label, ylim=axis.limits(chart.axes.get_ylim()))
    return chart.finished()


def _against_names(arms: list[Arm], axis: Axis) -> Chart:
    names = [_wrapped(arm.legend, 28) for arm in arms]
    chart = Chart(0.7 + len(arms) * (0.2 + 0.1 * max(name.count("\n") for name in names)))
    for row, arm in enumerate(arms):
        seeds, pen = arm.by_seed(axis.measure), pen_for(arm.place)
        mean, margin = chart.note_estimate(arm.name, {}, seeds)
        chart.axes.errorbar(mean, row, xerr=margin or None, fmt=pen["marker"], capsize=2, color=pen["color"])
        chart.axes.plot(list(seeds.values()), [row] * len(seeds), color=pen["color"], **_SINGLE_RUNS)
    chart.axes.set_yticks(range(len(arms)), names, fontsize=6.5)
    chart.axes.xaxis.set_major_locator(MaxNLocator(4))
    chart.axes.set(xlabel=axis.label, xlim=axis.limits(chart.axes.get_xlim()), ylim=(len(arms) - 0.5, -0.5))
    return chart


def line_key(arms: list[Arm]) -> str | None:
    """The numeric key along which the arms form a few lines, as in a grid."""
    trained = [arm for arm in arms if not arm.is_baseline]
    for key in numeric_keys(trained):
        lines = len(_series(trained, key))
        places = lines * len({arm.values[key] for arm in trained})  # a random search leaves most of them empty
        if lines <= min(len(COLOURS), len(trained) / 2) and len(trained) >= 2 / 3 * places:
            return key
    return None


def comparison(arms: list[Arm], axis: Axis) -> Chart | None:
    shown = [arm for arm in arms if arm.by_seed(axis.measure)]
    if len(arms[0].results) == len(arms) == 1 or not shown:
        return None
    key = line_key(shown)
    if key:
        return _against_number(shown, key, axis)
    return _against_names(shown, axis) if len(shown) <= _MOST_ROWS else None


def against_drawn_values(arms: list[Arm], key: str, axis: Axis) -> Chart:
    """Points without lines, since other settings vary too."""
    chart = Chart()
    for arm in arms:
        mean, _ = chart.note_estimate(arm.name, {key: arm.values[key]}, arm.by_seed(axis.measure))
        chart.axes.plot(arm.values[key], mean, **pen_for(arm.place))
    if _is_logarithmic([arm.values[key] for arm in arms]):
        chart.axes.set_xscale("log")
        chart.axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        chart.axes.xaxis.set_major_formatter("{x:g}")
        chart.axes.xaxis.set_minor_locator(NullLocator())
    chart.axes.set(xlabel=_key_label(key), ylabel=axis.label, ylim=axis.limits(chart.axes.get_ylim()))
    return chart


def _drawn_runs(arm: Arm) -> list[Result]:
    """A mean over runs of unequal length would jump where one ends, and a diverged run would take over the axis."""
    return arm.finished or [result for result in arm.results if result.rows and result.folder.status != "failed"]


def _band(chart: Chart, arm: Arm, name: str, x_name: str, points: Points, pen: Mapping[str, Any]) -> list[float]:
    """The mean over seeds, in a band from the lowest of them to the highest. Returns the places drawn."""
    found: dict[float, dict[int, float]] = defaultdict(dict)
    for result in _drawn_runs(arm):
        for place, value in (point for row in result.rows for point in points(row)):
            found[place][result.seed] = float(value)
    x, first = sorted(found), len(chart.table)
    for place in x:
        chart.note(name, {x_name: place}, found[place], min(found[place].values()), max(found[place].values()))
    means, low, high = ([row[column] for row in chart.table[first:]] for column in ("mean", "low", "high"))
    if x:
        chart.axes.plot(
            x, means, **{"label": _label(arm.legend), "markevery": 1 + len(x) // 8, "clip_on": False, **pen}
        )
    if low != high:
        chart.axes.fill_between(x, low, high, color=pen["color"], alpha=0.18, linewidth=0)
    return x


def curves(arms: list[Arm], axis: Axis, reference: str | None = None) -> Chart | None:
    def by_step(name: str) -> Points:
        return lambda row: [(row["step"], axis.scale * row[name])] if name in row else []

    trained = [result for arm in arms if not arm.is_baseline for result in _drawn_runs(arm)]
    if not any(axis.measure in row for result in trained for row in result.rows):
        return None
    chart = Chart()
    for arm in arms:
        if arm.is_baseline:
            _level(chart, arm, axis.measure, arm.place)
        elif _band(chart, arm, arm.name, "step", by_step(axis.measure), pen_for(arm.place)) and reference:
            dotted = pen_for(arm.place, linestyle=":", linewidth=0.8, marker="", label=None)
            _band(chart, arm, f"{arm.name}, {reference}", "step", by_step(reference), dotted)
    chart.axes.set(xlabel="Step", ylabel=axis.label, ylim=axis.limits(chart.axes.get_ylim()))
    chart.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart.finished(name_a_lone_series=len(arms) > 1 or bool(arms[0].results[0].origin))


def _drift_steps(arm: Arm) -> set[int]:
    """The steps at which every seed measured drift by age."""
    runs = _drawn_runs(arm)
    steps = [{row["step"] for row in run.rows if any(name.startswith(_DRIFT) for name in row)} for run in runs]
    return set.intersection(*steps) if steps else set()


def _nearest(steps: set[int], wanted: float) -> int:
    return min(steps, key=lambda step: (abs(step - wanted), -step))


def _drift_lines(arms: list[Arm]) -> list[tuple[Arm, int]]:
    """One arm at several steps, or several arms halfway: at the end, a decayed learning rate leaves no drift."""
    measured = {arm: steps for arm in arms if (steps := _drift_steps(arm))}
    if not measured:
        return []
    last, shared = min(map(max, measured.values())), set.intersection(*measured.values())
    if len(arms) == 1:
        steps = {_nearest(shared, last * part / _DRIFT_STEPS) for part in range(1, _DRIFT_STEPS + 1)}
        return [(arms[0], step) for step in sorted(steps)]
    return [(arm, _nearest(shared or steps, last / 2)) for arm, steps in measured.items()]


def drift_by_age(arms: list[Arm]) -> Chart | None:
    """Each line is from one step. The encoder slows as it trains, so a mean over steps would mix age with time."""

    def at(step: int) -> Points:
        return lambda row: [
            (int(name.removeprefix(_DRIFT)), drift)
            for name, drift in row.items()
            if name.startswith(_DRIFT) and row["step"] == step
        ]

    lines = _drift_lines(arms)
    if not lines:
        return None
    chart, ages, steps = Chart(), set(), {step for _, step in lines}
    for index, (arm, step) in enumerate(lines):
        if len(arms) == 1:
            pen = pen_for(index, label=f"step {step:,}")
        else:
            pen = pen_for(arm.place, label=_label(arm.legend if len(steps) == 1 else f"{arm.legend}, step {step:,}"))
        ages.update(_band(chart, arm, arm.name, "age", at(step), pen | {"markevery": 1}))
        for point in chart.table:
            point.setdefault("step", step)
    chart.axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)  # bins double, from an age of 0
    _set_ticks(chart, sorted(ages), sorted(ages))
    chart.axes.set_yscale("symlog", linthresh=1e-5, linscale=0.5)  # drift spans decades, and may be exactly 0
    chart.axes.yaxis.set_major_formatter(lambda drift, _: f"{drift:.5f}".rstrip("0").rstrip("."))
    when = f", measured at step {min(steps):,}" if len(steps) == 1 else ""
    chart.axes.set(xlabel=f"Age in steps (up to){when}", ylabel="Drift (1 − cosine, log scale)", ylim=(0, 2))
    return chart.finished(name_a_lone_series=len(arms) > 1)


def scatter(points: list[list[Any]], classes: list[str]) -> Chart:
    chart = Chart(2.8)
    chart.table = [{"class": classes[label], "x": x, "y": y} for x, y, label in points]
    labels = sorted({label for _, _, label in points})
    for index, label in enumerate(labels):
        x, y, _ = zip(*(point for point in points if point[2] == label))
        name = _label(classes[label][:24]) if len(labels) <= _NAMED_CLASSES else None
        chart.axes.plot(x, y, markersize=2, markeredgewidth=0, label=name, **pen_for(index, linestyle=""))
    chart.axes.set_axis_off()
    return chart.finished()
