import csv
import json
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from moco.commands.main import main
from moco.config.schema import Columns, Data
from moco.data.evidence import weigh
from moco.data.readers.numbers import numbers_in
from moco.data.readers.tables import read_table, read_tables
from moco.data.sources.text import read_sentences
from moco.data.table import SPLITS
from moco.errors import MocoError
from moco.runs.opening import build_source
from tests.data.earlier import known_from
from tests.fixtures import recipe_words, write_csv
from tests.helpers import CPU, config, run

EXPECTED = [('a "b", c', "é", 1.5), ("d", "007", 2)]


def read(content, name="t.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(Path(name), Columns(), ("text", "second"), ("score",), headless=("text", "second", "score"))
    return list(zip(table.texts("text"), table.texts("second"), numbers_in(table, "score")))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ('text,second,score\n"a ""b"", c",é,1.5\nd,007,2\n', "t.csv"),
        ('"a ""b"", c",é,1.5\nd,007,2', "t.csv"),
        ('My pairs;;\na "b",\xa0c;é;1,5\nd;007;2', "t.csv"),
        ('\ufeffMy pairs;;\r\n;;\r\n Text ;SECOND;Score;\r\n"a ""b"", c";é;1,5;\r\n;;\r\nd;007;2;\r\n', "t.CSV"),
        ('score\tnote\tsecond\ttext\n1.5\t"x\té\ta "b", c\n2\t\t007\td\n', "t.tsv"),
        (
            '\ufeff{"Text": "a \\"b\\", c", "second": "é", "score": 1.5}\r\n\r\n'
            '{"text": "d", "second": "007", "score": "2"}',
            "t.jsonl",
        ),
    ],
)
def test_a_table_as_people_save_it_reads_the_same(content, name):
    assert read(content, name) == EXPECTED


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("text,second,score\na,b,1\na,,1", "t.csv", "t.csv, line 3: there is no second"),
        ("text,second,score\n\na,b,c,1", "t.csv", "line 3: more cells than the 3 columns"),
        ("text,second,score\na,b,high", "t.csv", "line 2: 'high'"),
        ("text;second;score\na;b;1,234", "t.csv", "thousands separator"),
        ('text,second,score\na,b,1\n"a,b,1\nc,d,2\n', "t.csv", "line 3"),
        ("text,second,text\na,b,c", "t.csv", "two columns are named text"),
        ("one,two,three\na,b,1", "t.csv", "no header row with text"),
        ("text,second\n", "t.csv", "no rows"),
        ("text,second\né,b".encode("cp1252"), "t.csv", "Save it as UTF-8"),
        ('{"text": "a", "second": "b", "score": 1}\n{"text":', "t.jsonl", "line 2: this is not JSON"),
        ('{"text": ["a"]}', "t.jsonl", "line 1: text must"),
        ('{"text": "a \\ud83d"}', "t.jsonl", "line 1: text holds .*ud83d.*half of a character"),
        ("0,a red cat,0\n1,a blue dog,1", "t.csv", "column 1 looks like ids.*columns.order"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(content, name, message):
    with pytest.raises(MocoError, match=message):
        read(content, name)


def test_splits_come_from_a_column_or_from_file_names():
    def sizes(root):
        table = read_tables(Data(root=root), lambda path: read_table(path, Columns(), ("text",), ("split",)))
        return Counter(SPLITS[split] for split in weigh(table, Data()))

    Path("all.csv").write_text("text,split\na,Train\nb,train\nc,dev")
    assert sizes(".") == {"train": 2, "validation": 1}
    Path("My_Train.csv").write_text("text\na")
    Path("my-test.jsonl").write_text('{"text": "b"}')
    assert sizes(".") == {"train": 1, "test": 1}
    Path("all.csv").write_text("text,split\na,train\nb,tset")
    with pytest.raises(MocoError, match="line 3: the split must be"):
        sizes("all.csv")


def test_a_split_column_outranks_the_name_of_its_file(data):
    rows = [
        (f"a{' cat' * row}", f"the{' dog' * row}", 4 + row % 2, "train" if row < 8 else "test") for row in range(12)
    ]
    write_csv(Path("d/pairs_train_test.csv"), [("text", "second", "score", "split"), *rows])
    by_column, by_name = (
        build_source(config(recipe_words("sbert", data), "data.root=d", by), CPU)
        for by in ("", "data.split_by=name data.train_names=pairs_train_test")
    )
    assert (by_column.size, by_column.benchmark.first.count, by_name.size, by_name.benchmark) == (8, 4, 12, None)


def test_tables_that_are_not_read_are_named(caplog):
    for name in ("train.csv", "eval.csv", "more_pairs.csv", "README.txt"):
        write_csv(Path("d", name), [("text",), (name,)])
    table = read_tables(Data(root="d"), lambda path: read_table(path, Columns(), ("text",), ("split",)))
    assert table.texts("text") == ["train.csv"] and "Left out 2 files in d: eval.csv, more_pairs.csv." in caplog.text


def test_the_columns_of_a_table_without_a_header_can_be_listed():
    Path("t.csv").write_text("0,a red cat,0\n1,a blue dog,1")
    found = read_sentences(Path("t.csv"), config("columns.order=id,text,label"))
    assert found.texts("text") == ["a red cat", "a blue dog"] and not found.has("second")


def test_one_tab_does_not_make_sentences_a_table():
    Path("t.txt").write_text("a red cat\nthe\tdog\na bird\n")
    assert read_sentences(Path("t.txt"), config()).texts("text") == ["a red cat", "the\tdog", "a bird"]


@pytest.mark.parametrize(("ids", "users"), [("numbers", ["01", "1"]), ("text", ["01", "1", "1.0"])])
def test_ids_that_a_spreadsheet_gave_decimals_are_the_same(ids, users):
    write_csv(Path("r.csv"), [("userId", "movieId", "timestamp"), ("1", 5, 0), ("1.0", 6, 1), ("01", 5, 2)])
    assert build_source(config(f"recipe=movielens data.root=r.csv data.ids={ids}"), CPU).inputs[0].names == users


def latest(times, settings="", format_one=False):
    """The held-out item of one user, who chose the items 0, 1 and 2 at these times."""
    rows = [(1, item, time, -item) for item, time in enumerate(times)]
    write_csv(Path("r.csv"), [("userId", "movieId", "timestamp", "step"), *rows])
    settings = config("recipe=movielens data.root=r.csv", settings)
    ids = ({"kind": "id", "names": names, "width": 8} for names in (["1"], ["0", "1", "2"]))
    return build_source(settings, CPU, known_from(settings, *ids) if format_one else None).benchmark.relevant[0, 1]


@pytest.mark.parametrize(
    ("times", "item"),
    [
        (("2020-11-30 10:02", "2020-11-30 9:31", "2020-11-30 9:31:05"), 0),
        (("2020/9/30 9:31", "2020/10/1", "2020-W01-1"), 1),
        ((964982703, 964982703, 964981247), 1),
        (("1.7E+09", "1.6E+09", "1.5E+09"), 0),
    ],
)
def test_times_that_give_an_order_are_read(times, item):
    assert latest(times) == item


@pytest.mark.parametrize("times", [["1.6E+09"] * 3, ["1.52E+09", "1.53E+09", "1.53E+09"], [0] * 3])
def test_times_that_have_lost_their_order_are_refused_except_in_format_one(times):
    with pytest.raises(MocoError, match=r"share the time.*rounded.*columns\.time"):
        latest(times)
    assert latest(times, "columns.time=step") == 0
    assert latest(times, format_one=True) == 2


def test_times_with_thousands_separators_need_the_decimal_mark():
    with pytest.raises(MocoError, match=r"line 3: 1\.001.*data\.decimal"):
        latest(("998", "1.001", "999"))
    assert latest(("998", "1.001", "999"), "data.decimal=comma") == 1


def test_a_table_makes_no_python_objects_for_its_rows():
    rows = (f"{row % 600},{row % 9000},{1_200_000_000 + row}\n" for row in range(100_000))
    Path("r.csv").write_text("userId,movieId,timestamp\n" + "".join(rows))
    tracemalloc.start()
    try:
        table = read_table(Path("r.csv"), Columns(), ("user", "item", "time"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(table) == 100_000 and peak < 5 * Path("r.csv").stat().st_size


def test_one_long_text_does_not_set_the_width_of_all_names(data):
    run(recipe_words("simcse", data), "train.steps=1 eval.metrics=[] out=run")
    texts = ["a cat"] * 500 + ["the dog " * 4000 + "sees"]
    Path("t.txt").write_text("\n".join(texts))
    assert main(["embed", "run", "t.txt", "out.npz"]) == 0
    saved = np.load("out.npz")
    assert saved["names"].tolist() == [*texts[:-1], texts[-1][:1024]] and Path("out.npz").stat().st_size < 100_000
    assert json.loads(saved["long_names"].item()) == {"500": texts[-1]}


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("seed", range(4))
def test_a_table_that_is_read_in_blocks_has_the_cells_and_lines_that_were_written(seed, separator, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr("moco.data.readers.delimited._BLOCK", 64)
    cells = ["x" + "".join(random.choice(list('ab "\n,é'), random.integers(40))) + "y" for _ in range(200)]
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "second"), *zip(cells[::2], cells[1::2])])
    table = read_table(Path("t.csv"), Columns(), ("text", "second"))
    assert (table.texts("text"), table.texts("second")) == (cells[::2], cells[1::2])
    heights = [1 + (first + second).count("\n") for first, second in zip(cells[::2], cells[1::2])]
    assert table.number.tolist() == np.cumsum([2, *heights[:-1]]).tolist()
