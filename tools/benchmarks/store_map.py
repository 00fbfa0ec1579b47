"""Draws finished `map_labels` and `map_no_labels` sweeps as one figure, and asks what predicts the cost of staleness.

python -m tools.benchmarks.store_map map.svg SWEEP [SWEEP ...]
"""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from moco.studies.report.charts import COLOURS, STYLE
from moco.studies.report.results import Result, read_results
from moco.studies.verdicts import Scores, difference

METRIC = "recall_at_1"
STORES = ("Stale", "Momentum", "Transport")
NO_STORE = "No store"
EARLY = 0.25  # of a run's steps


@dataclass
class Panel:
    """One data set, with or without labels, at one batch size."""

    data: str
    labelled: bool
    batch: int
    runs: dict[tuple[str, int], list[Result]]  # by store and queue size, which is 0 for no store

    @property
    def title(self) -> str:
        return f"{self.data}, {'labels' if self.labelled else 'no labels'}, batch {self.batch}"

    @property
    def sizes(self) -> list[int]:
        return sorted({size for _, size in self.runs} - {0})

    def scores(self, store: str, size: int = 0) -> Scores:
        runs = self.runs[store, size]
        return Scores({run.seed: run.summary[METRIC] for run in runs}, runs[0].size.independent)

    def cost(self, size: int) -> float:
        """Of staleness: the points by which a stale store trails one with momentum."""
        return self.scores("Momentum", size).mean - self.scores("Stale", size).mean

    def early(self, size: int) -> dict[str, float]:
        """What the stale store's runs logged near their start."""
        rows = [
            row
            for run in self.runs["Stale", size]
            for row in run.rows
            if "drift" in row and row["step"] <= EARLY * run.summary["steps"]
        ]
        return {
            "Drift over spread": fmean(row["drift"] / row["stored_spread"] for row in rows),
            "1 − gradient cosine": fmean(1 - row["gradient_cosine"] for row in rows),
        }


def read_panels(sweeps: list[Path]) -> list[Panel]:
    found: dict[tuple[str, bool, int], dict[tuple[str, int], list[Result]]] = defaultdict(lambda: defaultdict(list))
    for run in (run for sweep in sweeps for run in read_results(sweep)):
        if run.config is None or not run.summary:
            raise SystemExit(f"{run.folder.path} is not finished.")
        config = run.config
        store = "Momentum" if config.method.momentum else "Transport" if config.refresh.policy != "none" else "Stale"
        panel = found[Path(config.data.root or config.data.name).stem, config.uses_labels, config.train.batch_size]
        panel[(store, config.queue.size) if config.stores_features else (NO_STORE, 0)].append(run)
    return [Panel(*key, runs) for key, runs in found.items()]


def _draw(panel: Panel, axes: Any) -> None:
    """Means over seeds. The printed table has the intervals."""
    lines = {store: [panel.scores(store, size).mean for size in panel.sizes] for store in STORES}
    lines[NO_STORE] = [panel.scores(NO_STORE).mean] * len(panel.sizes)
    looks = [("o-", COLOURS[1]), ("s-", COLOURS[0]), ("^-", COLOURS[2]), ("--", "black")]
    for (store, means), (style, colour) in zip(lines.items(), looks):
        axes.plot(panel.sizes, means, style, color=colour, label=store)
    axes.set_xscale("log")
    axes.set_xticks(panel.sizes, [f"{size:,}" for size in panel.sizes])
    axes.minorticks_off()
    axes.set_title(panel.title, fontsize=7.5)


def figure(panels: list[Panel], file: Path) -> None:
    rows = [[panel for panel in panels if panel.data == data] for data in dict.fromkeys(p.data for p in panels)]
    with mpl.rc_context(STYLE):
        whole = Figure((2 * max(map(len, rows)), 0.4 + 2 * len(rows)), layout="constrained")
        grid = whole.subplots(len(rows), max(map(len, rows)), sharey="row", squeeze=False)
        for row, places in zip(rows, grid):
            places[0].set_ylabel("Recall@1 (%)")
            for panel, axes in zip(row, places):
                _draw(panel, axes)
                axes.set_xlabel("Queue size")
        whole.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4, fontsize=7.5)
        whole.savefig(file, metadata={"Date": None} if file.suffix == ".svg" else None)


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    print("\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]), end="\n\n")


def print_scores(panels: list[Panel]) -> None:
    """Each store against no store, with the 95% interval of the difference."""
    rows = []
    for panel in panels:
        control = panel.scores(NO_STORE)
        for size in panel.sizes:
            gaps = [f"{difference([(panel.scores(store, size), control)], METRIC):+}" for store in STORES]
            early = [f"{value:.2f}" for value in panel.early(size).values()]
            rows.append([panel.title, f"{control.mean:.1f}", f"{size:,}", *gaps, *early])
    _print_table(["Panel", NO_STORE, "Queue", *STORES, *panels[0].early(panels[0].sizes[0])], rows)


def print_prediction(panels: list[Panel]) -> None:
    rows = []
    for data in dict.fromkeys(panel.data for panel in panels):
        cells = [
            (panel.early(size), panel.cost(size)) for panel in panels if panel.data == data for size in panel.sizes
        ]
        for measure in cells[0][0]:
            rho, p = spearmanr([early[measure] for early, _ in cells], [cost for _, cost in cells])
            rows.append([data, measure, str(len(cells)), f"{rho:.2f}", f"{p:.2g}"])
    _print_table(["Data", "Early measure", "Cells", "Spearman's ρ with the cost", "p"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", type=Path, help="the file to write, such as map.svg or map.pdf")
    parser.add_argument("sweeps", type=Path, nargs="+")
    options = parser.parse_args()
    panels = read_panels(options.sweeps)
    figure(panels, options.figure)
    print_scores(panels)
    print_prediction(panels)


if __name__ == "__main__":
    main()
