"""Text and interactions read the same from Parquet as from CSV."""

from datetime import datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from moco.config.schema import Columns, Data
from moco.data.readers.tables import find_tables, read_table
from moco.errors import MocoError
from moco.runs.opening import build_source
from tests.helpers import CPU, config


def write(**columns):
    pq.write_table(pa.table(columns), "train.parquet")
    pyarrow.csv.write_csv(pa.table(columns), "train.csv")


def test_text_has_the_same_cells_and_a_missing_column_is_named():
    write(Text=["a cat", " the dog "], second=["one", None], score=[0.5, 4.0])
    csv, parquet = (
        read_table(Path(name), Columns(), ("text",), ("second", "score")) for name in ("train.csv", "train.parquet")
    )
    assert parquet.cells.to_pylist() == csv.cells.to_pylist() and parquet.texts("text") == ["a cat", "the dog"]
    with pytest.raises(MocoError, match=r"no column caption.*columns\.caption"):
        read_table(Path("train.parquet"), Columns(), ("caption",))
    assert find_tables(Path(), Data()) == [Path("train.csv")]
    Path("train.csv").unlink()
    assert find_tables(Path(), Data()) == [Path("train.parquet")]


def test_interactions_with_dates_are_the_same_data():
    times = [datetime(2024, 1, 1) - timedelta(hours=row) for row in range(60)]
    write(userId=[row % 5 for row in range(60)], movieId=[row % 23 for row in range(60)], timestamp=times)
    layer = "data.name=interactions model.backbone=embedding"
    csv, parquet = (build_source(config(layer, f"data.root=train.{kind}"), CPU) for kind in ("csv", "parquet"))
    assert (parquet.size, parquet.fingerprint) == (csv.size, csv.fingerprint)
