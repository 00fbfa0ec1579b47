from pathlib import Path

import pytest

from moco.config.schema import Columns, Data
from moco.data.splits import read_splits
from moco.data.tables import read_table
from moco.errors import MocoError

EXPECTED = [('a "b", c', "é", 1.5), ("d", "007", 2)]


def read(content, name="t.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    table = read_table(Path(name), Columns(), ("text", "second"), ("score",), headless=("text", "second", "score"))
    return list(zip(table.texts("text"), table.texts("second"), table.numbers("score")))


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
    ],
)
def test_a_bad_row_is_named_by_file_and_line(content, name, message):
    with pytest.raises(MocoError, match=message):
        read(content, name)


def test_splits_come_from_a_column_or_from_file_names():
    def sizes(root):
        found = read_splits(Path(root), lambda path: read_table(path, Columns(), ("text",), ("split",)), Data())
        return {split: len(records) for split, records in found.items()}

    Path("all.csv").write_text("text,split\na,Train\nb,train\nc,dev")
    assert sizes(".") == {"train": 2, "validation": 1}
    Path("My_Train.csv").write_text("text\na")
    Path("my-test.jsonl").write_text('{"text": "b"}')
    assert sizes(".") == {"train": 1, "test": 1}
    Path("all.csv").write_text("text,split\na,train\nb,tset")
    with pytest.raises(MocoError, match="line 3: the split must be"):
        sizes("all.csv")
