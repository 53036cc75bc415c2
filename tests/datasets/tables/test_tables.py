import itertools
import re
import sys
import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest

from nplayers.datasets import MissingSplit, balanced_split, describe, load
from nplayers.datasets.catalogue import splits_of
from nplayers.datasets.tables import rows, sheet, signals
from tests.support.tables import lines, read, samples, trained_on

SHEET = "length,weight,ripe,kind\n5.1,1234.5,true,pear\n-4.25,20,false,café\n0.5,3e2,true,pear\n"
VALUES = np.float32([[5.1, 1234.5, 1], [-4.25, 20, 0], [0.5, 300, 1]])


def german(text):
    return text.replace(",", ";").replace(".", ",")


FORMS = {
    "clean": str,
    "decimal commas": german,
    "thousands points": lambda text: german(text).replace("1234", "1.234"),
    "thousands commas": lambda text: text.replace("1234.5", '"1,234.5"'),
    "tabs": lambda text: text.replace(",", "\t"),
    "aligned by spaces": lambda text: text.replace(",", "   "),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "quotes": lambda text: lines(
        [[f' "{cell}" ' for cell in row.split(",")] for row in text.splitlines()]
    ),
    "empty rows": lambda text: text.replace("\n", "\n\n,,,\n"),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "title": lambda text: "Fruit, 2024\nExported;by me\nRows,3\n\n" + text,
    "sep line": lambda text: "sep=;\n" + german(text),
    "capitals": lambda text: text.replace("kind", "KIND").replace("true", "TRUE"),
    "separate accents": lambda text: text.replace("é", "e\u0301"),
    "minus sign": lambda text: text.replace("-", "−"),
    "no last newline": str.rstrip,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_a_sheet_however_saved(form, write):
    data = read(write(FORMS[form](SHEET)), target="kind")
    np.testing.assert_array_equal(data.images, VALUES, strict=True)
    assert (data.classes, data.labels.tolist()) == (["café", "pear"], [1, 0, 1])
    assert data.columns == ["length", "weight", "ripe"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_must_be_named(encoding, write):
    path = write(SHEET, encoding=encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read(path, target="kind")
    assert read(path, target="kind", encoding=encoding).classes == ["café", "pear"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20", "inf", "row 3, column 'weight': 'inf' is not a number"),
        ("20", "1e39", "too large"),
        ("20", "2_0", "'2_0' is not a number"),
        ("5.1", "about 5", "row 2, column 'length': 'about 5' is not"),
        ("20", '"2,5"', "row 3, column 'weight'.*--decimal"),
        ("20", "2,5", "row 3: there are 5 cells"),
        ("café", '"café', "row 3: a quote is opened"),
        ("20,", "", "row 3: there are 3 cells"),
        ("ripe", "weight", "2 columns named 'weight'"),
        ("kind", "sort", "no column 'kind'.*length, weight, ripe, sort"),
    ],
)
def test_a_bad_cell_is_named(old, new, message, write):
    with pytest.raises(ValueError, match=message):
        read(write(SHEET.replace(old, new)), target="kind")


def test_a_doubtful_decimal_mark_is_asked_for(write):
    path = write("a\tlabel\n1,234\tx\n2,500\ty\n")
    with pytest.raises(ValueError, match="--decimal"):
        read(path)
    assert read(path, decimal=".").images.tolist() == [[1234], [2500]]
    assert read(path, decimal=",").images[1] == 2.5


def test_a_decimal_mark_that_shows_only_late(write):
    data = read(write("a;label\n" + "1;x\n2;y\n1;y\n" * 10_000 + "1.5;x\n"))
    assert data.images[-1] == 1.5


def test_the_target_is_named_unless_it_is_plain(write):
    assert read(write(SHEET.replace("kind", "Class"))).classes == ["café", "pear"]
    for text in (SHEET, "x,y,z\n1,2,3\n4,5,6\n"):
        with pytest.raises(ValueError, match="--target: its columns are"):
            read(write(text))


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        ([5, 1, 10], ["1", "5", "10"], [1, 0, 2]),
        ([-1, 1, "+1"], ["-1", "1"], [0, 1, 1]),
        (["1.0000000e+00", "2.0", 1], ["1", "2"], [0, 1, 0]),
        (["0E+00", "1E+00", "1e5"], ["0", "1", "1e5"], [0, 1, 2]),
        (["pear\0", "pear", "fig"], ["fig", "pear"], [1, 1, 0]),
        (["a", "A", "none"], ["A", "a", "none"], [1, 0, 2]),
    ],
)
def test_the_classes_are_the_values_that_occur(labels, classes, numbers, write):
    data = read(write(lines([["a", "label"], *([0.5, label] for label in labels)])))
    assert (data.classes, data.labels.tolist()) == (classes, numbers)


def test_a_class_in_another_letter_case_is_that_class(write):
    with pytest.warns(UserWarning, match="'Cat' as 'cat'"):
        data = read(write("a,label\n3,Cat\n1,cat\n2,cat\n1,dog\n"))
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [0, 0, 0, 1])


def test_regression_of_several_columns(write):
    path = write(SHEET)
    with pytest.raises(ValueError, match="--task regression"):
        read(path, target="length", ignore="kind")
    data = read(path, target=["weight", "length"], ignore="kind", task="regression")
    assert (data.classes, data.columns) == (["weight", "length"], ["ripe"])
    assert data.labels.tolist() == [[1234.5, 5.1], [20, -4.25], [300, 0.5]]


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("a,cat,dog\n3,1,0\n1,1,1\n2,0,1\n5,0,0\n", ["cat", "dog"]),
        ("a,tags\n3,cat\n1,dog;cat\n2,dog\n5,\n", "tags"),
        ("a,tags\n3,cat\n1,dog cat\n2,dog\n5,\n", "tags"),
        ("a,tags\n3,['cat']\n1,\"['cat', 'dog']\"\n2,['dog']\n5,[]\n", "tags"),
    ],
)
def test_several_labels_a_row(text, target, write):
    data = read(write(text), target=target, task="multilabel")
    assert data.classes == ["cat", "dog"]
    assert data.labels.tolist() == [[1, 0], [1, 1], [0, 1], [0, 0]]
    if "[" not in text:
        with pytest.raises(ValueError, match=r"row 3.*--task multilabel"):
            read(write(text.rpartition("5")[0]), target=target)


def test_labels_that_are_numbers_in_a_list(write):
    data = read(write('a,tags\n3,"1,0"\n1,2.0\n2,"2.0,1"\n'), task="multilabel")
    assert data.classes == ["0", "1", "2"]
    assert data.labels.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 1]]
    with pytest.raises(ValueError, match="column 'tags': no row has a label"):
        read(write("a,tags\n3,\n1,\n"), task="multilabel")


def test_a_header_of_numbers_and_a_sheet_with_none(write):
    data = read(write("850,852,kind\n0.5,0.25,a\n1.5,0.75,b\n"), target="kind")
    assert (data.columns, len(data)) == (["850", "852"], 2)
    assert samples(write("852,850\n1.5,2.5\n"), data)[0].tolist() == [[2.5, 1.5]]
    assert read(write("0,1,2\n0.5,0.25,7\n1.5,0.75,8\n"), target="2").classes == ["7", "8"]
    for options in ({}, {"target": "3"}):
        data = read(write("0.5,0.25,a\n1.5,0.75,b\n"), **options)
        assert (data.images.tolist(), data.classes) == ([[0.5, 0.25], [1.5, 0.75]], ["a", "b"])


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("0,1\n0.5,a\n1.5,b\n", [0.5, 1.5]),
        ("0,1\n1.5,1\n0.5,0\n", [1.5, 0.5]),
        ("0,1\n0.0,1.0\n0.5,2.0\n", [0, 0.5]),
        (",0,1\n0,7,1\n1,4,0\n", [7, 4]),
        ("0,1\n7,0\n4,1\n", [0, 7, 4]),
        ("0,1\n0.5,0\n1.5,1\n", [0, 0.5, 1.5]),
        ("0,1\n0.5,a\n0.25,1\n3.5,a\n1.5,a\n", [0, 0.5, 0.25, 3.5, 1.5]),
    ],
)
def test_pandas_header_of_two_columns_unless_it_is_like_the_rows(text, inputs, write):
    target = "1" if len(inputs) == 2 else "2"
    assert read(write(text), target=target).images[:, 0].tolist() == inputs


def test_a_lone_table_gives_up_a_fifth_also_for_a_trained_model(write):
    path = write(lines([["a", "label"], *([(-1) ** i * i, "xy"[i < 10]] for i in range(30))]))
    train, test = (load("table", path, split) for split in ("train", "test"))
    assert np.bincount(test.labels).tolist() == [4, 2]
    assert sorted(abs(np.concatenate([train.images, test.images])).flat) == list(range(30))
    again = load("table", path, "test", like=trained_on(train))
    np.testing.assert_array_equal(again.images, test.images)
    assert (
        len(load("table", write(path.read_text(), "test.csv"), "test", like=trained_on(train)))
        == 30
    )
    with pytest.raises(MissingSplit):
        load("table", path, "val")


def test_the_test_file_is_matched_by_column_name_unless_it_has_no_targets(write):
    path = write("a,b,label\n1,2,x\n3,4,y\n5,6,x\n", "train.csv")
    write("LABEL,b,a\ny,8,7\n", "test.csv")
    for given in (path, path.parent):
        test = load("table", given, "test")
        assert (test.images.tolist(), test.labels.tolist()) == ([[7, 8]], [1])
    write("a,b\n7,8\n", "test.csv")
    with pytest.warns(UserWarning, match="test.csv has no targets"):
        assert "held-out" in load("table", path, "test").name


def test_the_splits_share_one_parse_and_nothing_else(write):
    path = write("a,label\n1,x\n3,y\n", "train.csv")
    test = write("a,label\n2,y\n", "test.csv")
    read_split = splits_of("table", path)
    read_split("train").labels = None
    for file in (path, test):
        file.write_text("")
    assert [read_split(split).labels.tolist() for split in ("train", "test")] == [[0, 1], [1]]


def test_a_path_in_the_home_folder(write, monkeypatch):
    path = write(SHEET)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(path.parent))
    data = read(f"~/{path.name}", target="kind")
    np.testing.assert_array_equal(samples(f"~/{path.name}", data)[0], VALUES)


@pytest.mark.parametrize(("name", "cure"), [("a.csv.gz", "unpack it"), ("a.xlsm", "as .xlsx")])
def test_other_formats_are_named(name, cure, write):
    with pytest.raises(ValueError, match=cure):
        read(write(SHEET, name, encoding="utf-16"))


def test_predicting_matches_columns_by_name(write):
    data = read(write(SHEET), target="kind")
    new = write("note;RIPE;weight;length\nx;yes;1234,5;5,1\ny;no;20;-4,25\n;1;300;0,5\n", "new.csv")
    inputs, origins = samples(new, data)
    np.testing.assert_array_equal(inputs, VALUES)
    assert origins == [0, 1, 2]
    with pytest.raises(ValueError, match="no column 'ripe'"):
        samples(write("length,weight,x\n1,2,3\n"), data)
    with pytest.warns(UserWarning, match="in their order"):
        assert samples(write("1,2,0\n"), data)[0].tolist() == [[1, 2, 0]]


@pytest.mark.parametrize("result", [None, "><v>2</v>", ' t="str"><v></v>'])
def test_a_formula_needs_its_stored_result(result, tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    book, path = openpyxl.Workbook(), tmp_path / "data.xlsx"
    for row in [["a", "b", "label"], [1.5, "=A2+0.5", "x"], [2.5, 7, "y"], [0.5, 4, "x"]]:
        book.active.append(row)
    book.active["A9"].number_format = "0.0"  # Stored, and empty.
    book.save(path)
    if result is None:
        with pytest.raises(ValueError, match="formula in B2, but not its result"):
            read(path)
        return
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            cell = f'r="B2"{result.replace(">", "><f>A2+0.5</f>", 1)}</c>'.encode()
            new.writestr(name, re.sub(rb'r="B2".*?</c>', cell, old.read(name)))
    found = read(tmp_path / "saved.xlsx").images[:, 1]
    np.testing.assert_array_equal(found, [2 if "2" in result else np.nan, 7, 4])


def test_a_workbook(tmp_path, monkeypatch):
    openpyxl = pytest.importorskip("openpyxl")
    book, path = openpyxl.Workbook(), tmp_path / "data.xlsx"
    book.active.append(["Read me first"])
    table = [["length", "weight", "ripe", "kind"], [5.1, 1234.5, True, "pear"]]
    table += [[], [-4.25, 20, False, "café"], [0.5, "300", True, "pear"]]
    page = book.create_sheet("fruit")
    for row in [["Harvest"], *table]:
        page.append([None, *row])
    book.save(path)
    np.testing.assert_array_equal(read(path, target="kind").images, VALUES)
    book.copy_worksheet(page)["C3"] = "heavy"
    book.save(path)
    with pytest.raises(ValueError, match="fruit, fruit Copy: choose one with --sheet"):
        read(path, target="kind")
    with pytest.raises(ValueError, match="row 3, column 'weight'"):
        read(path, target="kind", sheet="fruit Copy")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"not a whole \.xlsx"):
        read(path)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[xlsx\]"):
        read(path)


@pytest.mark.parametrize(("suffix", "separator"), [("tsv", "\t"), ("txt", "  "), ("csv", ",")])
def test_ucr_files_are_padded_to_the_longest_of_both(suffix, separator, write):
    path = write(lines([[-1, 1, 2, "NaN"], [1, 3, 4, 5]], separator), f"X_TRAIN.{suffix}")
    write(lines([[1, 6, 7, 8, 9]], separator), f"X_TEST.{suffix}")
    with pytest.warns(UserWarning, match="TRAIN.*2 of 2 signals are shorter than 4 steps, and pad"):
        train, test = load("table", path), load("table", path, "test")
    assert train.images.tolist() == [[[1, 2, 2, 2]], [[3, 4, 5, 5]]]
    assert (test.images.tolist(), test.classes) == ([[[6, 7, 8, 9]]], ["-1", "1"])
    assert test.labels.tolist() == [1]


def test_a_bad_cell_that_makes_a_header_of_the_first_row_is_named(write):
    path = write(lines([[1, 0.5, "err", 0.1], *[[2, 0.3, 0.4, 0.5]] * 4], "\t"), "X_TRAIN.tsv")
    with pytest.raises(ValueError, match="counts as a header, as 'err' is no number"):
        load("table", path)


TS = """# A comment
@problemName X
@timeStamps false
@equalLength false
@classLabel true up Down
@data
1,2,3:4,5,6:up
7,8,9:1,2,3:Down
"""


def test_ts_files(write):
    expected = [[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [1, 2, 3]]]
    data = read(write(TS, "x.ts"))
    assert (data.images.tolist(), data.classes) == (expected, ["Down", "up"])
    assert data.labels.tolist() == [1, 0]
    text = "@timestamps TRUE\n@targetlabel true\n@data\n(2024-01-01 10:00:00,1.5),(2,3):0.25\n"
    data = read(write(text, "x.ts"))
    assert (data.task, data.images.tolist()) == ("regression", [[[1.5, 3]]])
    assert data.labels.tolist() == [[0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TS.replace("4,5,6", "?,?,?"), "row 7, channel 2, step 1: the signal has no values"),
        (TS[:-9], "row 8: expected 2 channels and a label"),
        (TS[:-2], "row 8: @classLabel lacks the label 'Dow'"),
        (TS.replace("Length false", "Length true").replace("7,", ""), "row 8.*@equalLength"),
        (TS.replace("@data\n", ""), "before @data"),
        (TS.replace("true up Down", "false"), "has no labels"),
    ],
)
def test_a_faulty_ts_file(text, message, write):
    with pytest.raises(ValueError, match=message):
        read(write(text, "x.ts"))


def test_splits_that_disagree_are_named(write):
    write(TS.replace(":4,5,6", "").replace(":1,2,3", ""), "X_TEST.ts")
    with pytest.raises(ValueError, match="number of channels"):
        load("table", write(TS, "X_TRAIN.ts"))


def test_predicting_pads_short_signals_and_has_windows_over_long_ones(write):
    data = read(write("1\t5\t6\t7\n2\t8\t9\t4\n", "X_TRAIN.tsv"))
    for text in ("2\t1\t2\t3\n", "1\t2\t3\n", "a,b,c,label\n1,2,3,2\n"):
        with warnings.catch_warnings(action="ignore"):
            assert samples(write(text, "new.tsv"), data)[0].tolist() == [[[1, 2, 3]]]
    with pytest.warns(UserWarning, match="padded"):
        inputs, rows = samples(write("@data\n4,5\n4,5,6,7\n", "new.ts"), data)
    assert (inputs.tolist(), rows) == ([[[4, 5, 5]], [[4, 5, 6]], [[5, 6, 7]]], [0, 1, 1])
    with pytest.raises(ValueError, match=r"\(2, 3\), and the model takes \(1, 3\)"):
        samples(write(TS, "new.ts"), data)


@pytest.mark.parametrize("stretch", [25, 500])
@pytest.mark.parametrize(("window", "hop"), [(10, 1), (10, None), (8, 13)])
def test_windows_never_share_a_row_across_splits(stretch, window, hop, write):
    labels = np.arange(1000) // stretch % 2
    path = write(
        lines([["a", "b", "label"], *([i + 0.5, -i / 2, k] for i, k in enumerate(labels))])
    )
    train, test = (load("table", path, s, window=window, hop=hop) for s in ("train", "test"))
    parts = [*balanced_split(train, 0.2), test]
    for one, other in itertools.combinations(parts, 2):
        assert not set(one.images[:, 0].flat) & set(other.images[:, 0].flat)
    for part in parts:
        assert (part.sample_shape, set(part.labels)) == ((2, window), {0, 1})
        shares = labels[part.images[:, 0].astype(int)].mean(axis=1)
        np.testing.assert_array_equal(part.labels, shares > 0.5)
    assert stretch == 500 or train.images[:, 0].max() < test.images[:, 0].min()
    assert f"windows of {window} rows" in describe({"train": train})
    inputs, starts = samples(path, train)
    assert (inputs[:, 0, 0] - 0.5).tolist() == starts == list(range(0, 1001 - window, hop or 5))


def test_the_targets_of_windows(write):
    path = write("a,p,q\n1,0,1\n2,0,1\n3,1,1\n4,1,0\n5,1,0\n")
    options = {"target": ["p", "q"], "window": 3, "hop": 1}
    assert read(path, task="multilabel", **options).labels.tolist() == [[0, 1], [1, 1], [1, 0]]
    assert read(path, task="regression", **options).labels.tolist() == [[1, 1], [1, 0], [1, 0]]
    with pytest.raises(ValueError, match="5 rows, too few for --window 6"):
        read(path, target="p", window=6)


def test_memory_is_in_proportion_to_the_numbers(write, monkeypatch):
    monkeypatch.setattr(sheet, "_BLOCK_CELLS", 1000)
    peaks = {}
    for count in (2000, 8000):
        path = write("a,b,c,label\n" + "0.123,4.567,8.912,x\n1.5,2.5,3.5,y\n" * (count // 2))
        tracemalloc.start()
        assert len(read(path, window=500, hop=1)) == count - 499
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (peaks[8000] - peaks[2000]) / 6000 < 200  # a row's cells as text take 300 bytes


def test_limits(write, monkeypatch):
    monkeypatch.setattr(signals, "MAX_PADDED", 11)
    with pytest.raises(ValueError, match="more than 11 numbers"):
        read(write(TS, "x.ts"))
    monkeypatch.setattr(rows, "MAX_BYTES", 20)
    for path in (write(SHEET), write(TS, "x.ts")):
        with pytest.raises(ValueError, match="the limit for a table"):
            read(path)


@pytest.mark.parametrize("reader", ["folder", "npz", "cifar10"])
@pytest.mark.parametrize("name", ["x.ts", "x.TSV", "x.xlsx"])
def test_other_readers_point_to_this_one(reader, name, write):
    with pytest.raises(ValueError, match="--dataset table"):
        load(reader, write(TS, name))


def test_the_archives_files_as_numpy_reads_them(test_data):
    path = test_data / "signals" / "ECG5000_TEST.tsv"
    data, expected = load("table", path, "test"), np.loadtxt(path, np.float32)
    np.testing.assert_array_equal(data.images[:, 0], expected[:, 1:])
    np.testing.assert_array_equal(data.labels + 1, expected[:, 0])
    motions = load("table", test_data / "signals" / "BasicMotions_TRAIN.ts", "test")
    assert (motions.images.shape, len(motions.classes)) == ((40, 6, 100), 4)
