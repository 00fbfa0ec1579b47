"""A recording's channels are the columns that the user means."""

import logging
import os
from pathlib import Path

import numpy as np
import pytest

from moco.commands.main import main
from moco.config.schema import Data
from moco.data.readers.recordings import in_order, read_recording, read_recordings
from moco.errors import MocoError
from moco.runs.opening import build_source
from tests.data.earlier import known_from
from tests.fixtures import write_csv
from tests.helpers import CPU, config, run

EEG = "recipe=eeg data.root=d data.window=32 data.limit=null"


def read(text, **settings):
    Path("r.csv").write_text(text)
    return read_recording(Path("r.csv"), Data(**settings))


def recordings(header, row, folders=("a", "b")):
    """`row` is given the instant, the folder's number and some noise."""
    random = np.random.default_rng(0)
    for label, folder in enumerate(folders):
        for index in range(5):
            rows = [row(instant, label, random.normal()) for instant in range(128)]
            write_csv(Path("d", folder, f"{index}.csv"), [header, *rows] if header else rows)


def source(text=""):
    return build_source(config(EEG, text), CPU)


@pytest.mark.parametrize(
    ("text", "names", "values"),
    [
        ("c3,label\n1.5,0\n2.5,0", ["c3"], [[1.5], [2.5]]),
        (
            "time,thumb_emg,index_emg,T_skin\n0,1,2,3\n1,4,5,6",
            ["thumb_emg", "index_emg", "t_skin"],
            [[1, 2, 3], [4, 5, 6]],
        ),
        ("time,c3,c4\ns,uV,uV\n0,1.5,2\n1,2.5,3", ["c3", "c4"], [[1.5, 2], [2.5, 3]]),
        ("elapsed_ms,c3\n0,1.5\n4,2.5", ["c3"], [[1.5], [2.5]]),
        ("0,1,2\n.5,.25,.75\n1.5,2.5,3.5", ["0", "1", "2"], [[0.5, 0.25, 0.75], [1.5, 2.5, 3.5]]),
        (",0,1\n0,5,6\n1,7,8", ["0", "1"], [[5, 6], [7, 8]]),
        ("time,450,500\n0,1.5,2\n1,2.5,3", ["450", "500"], [[1.5, 2], [2.5, 3]]),
        ("time,c3,marker\n0,1.5,\n1,2.5,blink\n2,3.5,", ["c3"], [[1.5], [2.5], [3.5]]),
        ("Date,c3\n2024-01-31 10:00,1.5\n2024-01-31 10:01,2.5", ["c3"], [[1.5], [2.5]]),
        ("Rate,256\nGain,2\nC3,C4\n1.5,2\n2.5,3", ["c3", "c4"], [[1.5, 2], [2.5, 3]]),
        ("Date,2020-11-30\nC3,C4\nuV,uV\n1,2\n4,3", ["c3", "c4"], [[1, 2], [4, 3]]),
        ("Rate,256\nDate,C3\n2024-01-31,1.5\n2024-02-01,2.5", ["c3"], [[1.5], [2.5]]),
        ("time,450\ns,uV\n0,1.5\n1,2.5", ["450"], [[1.5], [2.5]]),
        ("C3;C4\n12.375;-1.625\n-3.250;2.125", ["c3", "c4"], [[12.375, -1.625], [-3.25, 2.125]]),
        ("C3;C4\n12;5\n1.625;4.125\n0.125;3", ["c3", "c4"], [[12, 5], [1.625, 4.125], [0.125, 3]]),
        ("C3;C4\n1.643,5;1,643.5\n-2.134;979", ["c3", "c4"], [[1643.5, 1643.5], [-2134, 979]]),
        ("Rate,256\nC3\n13\n12,5\n-3,0625", [], [[13], [12.5], [-3.0625]]),
    ],
)
def test_signals_are_kept_and_times_and_labels_are_not(text, names, values):
    found = read(text)
    assert (found.names, found.values.tolist()) == (names, values)


def test_a_row_of_units_does_not_hide_that_channels_are_swapped():
    swapped = read("time,c4,c3\ns,uV,uV\n0,2,1.5\n1,3,2.5")
    assert in_order("r.csv", swapped, ["c3", "c4"]).tolist() == [[1.5, 2], [2.5, 3]]


@pytest.mark.parametrize(
    ("text", "message", "setting", "values"),
    [
        ('x\n1.5\n""\n2.5\n\n3.5', "line 3: an empty row", {"empty_rows": "skip"}, [[1.5], [2.5], [3.5]]),
        ("0,1,2\n5,6,7\n8,9,1", "column numbers", {"numbered_header": True}, [[5, 6, 7], [8, 9, 1]]),
        ("t,c3\n36.5,1\n36.25,2", "column t falls", {"channels": ["t", "c3"]}, [[36.5, 1], [36.25, 2]]),
        ("c3,mood\n1.5,calm\n2.5,calm", "line 2: 'calm'", {"channels": ["C3"]}, [[1.5], [2.5]]),
        ("time,c3,c4\n0,1.5,\n1,2.5,", "line 2: a number is missing", {"channels": ["2"]}, [[1.5], [2.5]]),
        ("#DIV/0!,1.5\n2.5,3.5", "line 1: '#DIV/0!'", {"channels": ["2"]}, [[1.5], [3.5]]),
        ("about 2,1.5\n2.5,3.5", "line 1: 'about 2'", {"channels": ["2"]}, [[1.5], [3.5]]),
    ],
)
def test_what_is_in_doubt_is_refused_with_the_setting_that_settles_it(text, message, setting, values):
    with pytest.raises(MocoError, match=rf"{message}.*data\.{next(iter(setting))}"):
        read(text)
    assert read(text, **setting).values.tolist() == values


@pytest.mark.parametrize(
    ("text", "setting", "values"),
    [
        ("C3;C4\n-979;-1.643\n-2.134;-684", {"decimal": "comma"}, [[-979, -1643], [-2134, -684]]),
        ("C3;C4\n-979;-1,643\n-2,134;-684", {"decimal": "point"}, [[-979, -1643], [-2134, -684]]),
        ("C3\n-979\n1.125", {"decimal": "point"}, [[-979], [1.125]]),
        ("C3\n12,345\n-3,210", {"decimal": "comma"}, [[12.345], [-3.21]]),
        ("C3\n12,5\n13\n1,5E-05", {"decimal": "comma"}, [[12.5], [13], [1.5e-5]]),
        ("My EEG\n12,345\n-3,210", {"channels": ["1", "2"]}, [[12, 345], [-3, 210]]),
        ("Rate,256\nSubject,Ann\nC3,C4\n1.5,2\n2.5,3", {"channels": ["c3", "c4"]}, [[1.5, 2], [2.5, 3]]),
    ],
)
def test_doubtful_marks_and_titles_are_settled_as_advised(text, setting, values):
    with pytest.raises(MocoError, match=rf"data\.{next(iter(setting))}"):
        read(text)
    np.testing.assert_array_equal(read(text, **setting).values, np.float32(values))


@pytest.mark.parametrize("text", ["C3,C4\nlost,2\n1.5,3", "day,c3\nMon,1.5\nTue,lost\nWed,2.5"])
def test_a_spoilt_reading_is_no_title(text):
    with pytest.raises(MocoError, match="line 2"):
        read(text)


def test_a_format_one_run_keeps_its_decimal_points():
    Path("r.csv").write_text("C3;C4\n-979;-1.625\n-2.125;-684")
    data = known_from(config(EEG), {"kind": "series", "channels": 2, "window": 32}).rules.applied(config(EEG)).data
    assert read_recording(Path("r.csv"), data).values.tolist() == [[-979, -1.625], [-2.125, -684]]


def test_a_label_column_is_no_channel_and_the_choice_is_printed(caplog):
    caplog.set_level(logging.INFO, "moco")
    recordings(("time", "c3", "label"), lambda instant, label, noise: (instant, noise, label))
    assert source().benchmark.train.read(np.arange(2)).shape == (2, 1, 32)
    assert "of 1 channel (c3)" in caplog.text and "Columns left out: time, label" in caplog.text


@pytest.mark.parametrize(
    ("header", "row", "message", "channel"),
    [
        (("c3", "stage"), lambda instant, label, noise: (noise, label), "stage hardly changes", "c3"),
        (None, lambda instant, label, noise: (instant / 4, noise), "1 only rises", "2"),
    ],
)
def test_labels_and_times_under_other_names_show_in_their_values(header, row, message, channel):
    recordings(header, row)
    with pytest.raises(MocoError, match=rf"{message}.*data\.channels={channel}$"):
        source()
    assert source(f"data.channels={channel}").inputs[0].channels == 1


def test_training_and_testing_folders_are_splits():
    recordings(None, lambda instant, label, noise: (noise,), ("Training/a", "Training/b", "Testing/a", "Testing/b"))
    task = source().benchmark
    assert (task.classes, task.train.count, task.held_out.count) == (["a", "b"], 40, 40)
    Path("d/Training").rename("d/train_set")
    Path("d/Testing").rename("d/holdout")
    assert source().size == 40 and source().benchmark is None  # holdout is no known name, and is left out
    assert source("data.train_names=train_set data.test_names=holdout").benchmark.classes == ["a", "b"]


def test_a_folder_name_that_is_not_utf_8_is_trained_on_scored_and_embedded():
    recordings(None, lambda instant, label, noise: (noise,), (os.fsdecode(b"caf\xe9"), "tea"))
    assert source().benchmark.classes == ["caf\\xe9", "tea"]
    run(EEG, "eval.metrics=knn eval.during=0 out=run")
    assert [main(line.split()) for line in ("eval run", "report run", "embed run d out.npz")] == [0, 0, 0]
    assert os.fsencode(np.load("out.npz")["names"][0]) == b"caf\xe9/0.csv:0"


@pytest.mark.parametrize(
    "body",
    [
        "0,1.25,-2e3\n1,3,4\n",
        "0,1.25,2.5\r\n1,-3.5,4\r\n\r\n",
        "0,1,2\n1,3,4",
        "0,1.643,2.5\n1,979,4",
        "0,1.5,2.5\n\n1,3,4",
        "0,1.5,2.5\n1,,4",
        "0,1.5,2.5\n1,3,4,5",
        "0,1.5,2.5\n1,1e39,4",
        "0,1.5,2.5\n1,3-1,4",
        "",
    ],
)
def test_a_file_reads_the_same_after_another_with_its_header(body):
    def outcome(read):
        try:
            return [np.asarray(part).tolist() for part in read()[:4]]
        except MocoError as error:
            return str(error)

    paths = [Path("first.csv"), Path("second.csv")]
    for path, text in zip(paths, ("0,1.5,2.5\n1,3,4\n", body)):
        path.write_bytes(f"time,c3,c4\n{text}".encode())
    assert outcome(lambda: list(read_recordings(paths, Data()))[1]) == outcome(lambda: read_recording(paths[1]))
