"""The first samples that training meets, beside the views that it makes of them."""

import numpy as np
from torch import Tensor

from moco.config.schema import Config
from moco.runs.sheets.sheet import Sheet
from moco.runs.sheets.tiles import Shown, Tiler
from moco.training.step import Learner

_SAMPLES = 12


def first_views(learner: Learner, count: int) -> tuple[np.ndarray, dict[int, Tensor]]:
    """The ids at the head of the first batch, and each view of them that the method asks for."""
    planner, method = learner.planner, learner.method
    ids = planner.order.ids(0)[:count]
    seeds = {view: planner.seeds(0, view)[:count] for view in sorted({*method.views, *method.key_views})}
    return ids, dict(zip(seeds, planner.source.views(ids, seeds)))


def views_sheet(config: Config, learner: Learner) -> Sheet:
    source, (ids, views) = learner.planner.source, first_views(learner, _SAMPLES)
    further = "negative" if source.view_count > 2 else "small crop"
    columns = [(f"view {view + 1}" if view < 2 else further, view, batch) for view, batch in views.items()]
    caption = "The head of the first batch, as training makes it."
    if source.inputs[0].kind in ("image", "series"):
        columns.insert(0, ("as evaluated", 0, source.samples().read(ids)))
    if source.needs_dropout:
        caption += " The views are one text, and differ by dropout inside the model."
    rows, tiler, splits = [], Tiler(config, source.inputs), source.splits
    named = splits if splits and source.inputs[0].kind == "image" and len(splits.train) == source.size else None
    for place, sample in enumerate(ids):
        label = source.classes[source.labels[sample]] if source.classes and source.labels is not None else ""
        name = named.table.name(named.train[sample]) if named else ""
        note = name if f"{label}/" in name else ", ".join(filter(None, [label, name]))
        first, *others = (Shown(batch[place], view) for _, view, batch in columns)
        rows.append(tiler.row([first._replace(note=note), *others]))
    return Sheet(caption=caption, columns=[title for title, _, _ in columns], rows=rows)
