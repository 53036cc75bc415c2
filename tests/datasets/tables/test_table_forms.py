"""Tables as other programs write them: read for what they say, or refused."""

from contextlib import nullcontext

import numpy as np
import pytest

from nplayers.datasets import describe, load
from tests.support.tables import decoded, lines, read, samples, trained_on

pytestmark = pytest.mark.filterwarnings("error")

ROWS = [
    [row * row % 17 + 0.5, ["light red", "blue"][row % 2], row % 5, "xy"[row % 3 > 0]]
    for row in range(12)
]
HEADER = ["mass", "colour", "legs", "label"]
TEXT = lines([HEADER, *ROWS])


def quoted(row, quote='"'):
    return [f"{quote}{cell}{quote}" if isinstance(cell, str) else cell for cell in row]


FORMS = {
    "many comments above": '# a 5" note, with, three, commas\n' * 2000 + TEXT,
    "comments inside": TEXT.replace("y\n", 'y\n#checked\n# so, "far\n#1.5,blue,2,x\n#a,b,c,d\n'),
    "a commented header": "# made by hand\n# " + TEXT,
    "units": lines([HEADER, ["(kg)", "", "1/m", ""], *ROWS]),
    "the header again": lines([HEADER, *ROWS[:5], HEADER, *ROWS[5:]]),
    "R": lines([quoted(HEADER), *(quoted([str(i), *r]) for i, r in enumerate(ROWS, 1))], " "),
    "single quotes": lines(quoted(row, "'") for row in [HEADER, *ROWS]),
    "spaces and tabs": "".join("  {}   {}  {}\t{} \n".format(*quoted(r)) for r in [HEADER, *ROWS]),
    "doubled tabs": lines(map(quoted, [HEADER, *ROWS]), "\t").replace("\t3", "\t\t3"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_however_written(form, write):
    path = write(FORMS[form])
    data = read(path)
    assert (data.columns, decoded(data)) == (HEADER[:3], [row[:3] for row in ROWS])
    assert [data.classes[label] for label in data.labels] == [row[3] for row in ROWS]
    with pytest.warns(UserWarning, match="row 2") if form == "units" else nullcontext():
        np.testing.assert_array_equal(samples(path, data)[0], data.images)


def test_an_arff_file(write):
    head = "% note\n@relation r\n@attribute mass numeric\n@attribute colour {'light red',blue}\n"
    head += "@attribute legs {0,1,2,3,4}\n@attribute class {x,y}\n@data\n"
    body = lines([a, f"'{b}'", c, d] for a, b, c, d in ROWS) + "?,?,1,x\n"
    data = read(write(head + body, "a.arff"))
    assert decoded(data) == [*([a, b, str(c)] for a, b, c, _ in ROWS), [None, None, "1"]]
    with pytest.raises(ValueError, match=r"not an ARFF file.*\.csv"):
        read(write(head + "1,green,1,x\n", "a.arff"))


def test_cells_that_start_with_a_hash_are_no_comments(write):
    data = read(write("ink,a,label\n" + "#f00,1.5,x\nred,2,y\n#N/A,3,y\n" * 3))
    assert decoded(data) == [["#f00", 1.5], ["red", 2], [None, 3]] * 3
    assert read(write("#,a,label\n1,0.5,x\n2,1.5,y\n")).columns == ["a"]


@pytest.mark.parametrize("delimiter", [" ", ","])
def test_numpys_header(delimiter, tmp_path, rng):
    values, path = rng.normal(size=(5, 3)), tmp_path / "a.txt"
    np.savetxt(path, values, header="a b c", delimiter=delimiter)
    data = read(path, target="b", task="regression")
    assert (data.columns, data.labels[:, 0].tolist()) == (["a", "c"], values[:, 1].tolist())


def test_pandas_numbers_are_a_header(write, rng):
    values = rng.integers(4, size=(900, 4))
    data = read(write(lines([range(4), *values])), target="3", task="regression")
    np.testing.assert_array_equal(np.hstack([data.images, data.labels]), values)


def test_text_alone_with_no_header(write):
    rows = [["pq"[row % 2], "rst"[row % 3], "uv"[row % 5 > 1]] for row in range(30)]
    data = read(write(lines(rows)), target="1")
    assert decoded(data) == [row[1:] for row in rows]
    assert samples(write("t,u\n", "new.csv"), data)[0].tolist() == [[2, 0]]


def test_a_faulty_first_row_is_no_header(write):
    with pytest.raises(ValueError, match="row 1, column 1: 'about 5' is not a number"):
        read(write(lines([["about 5", "blue", 4, "x"], *ROWS])), target="4")


def test_new_rows_with_no_header_are_placed_by_their_width(write):
    rows = [[row % 2, row + 0.5, row % 7 + 0.25, row % 4, row % 5 + 0.75] for row in range(20)]
    data = read(write(lines(rows)), target="1", ignore="4")
    for text, expected in [
        ("?,1.5,2.25,3,4.75", [1.5, 2.25, 4.75]),
        ("1.5,2.25,4.75", [1.5, 2.25, 4.75]),
        ("0,1.5,2.25,3,", [1.5, 2.25, np.nan]),
    ]:
        np.testing.assert_array_equal(samples(write(text, "new.csv"), data)[0], [expected])
    data = read(write(lines(row[:4] for row in rows)), target="1", ignore="4")
    with pytest.raises(ValueError, match=r"give all 4 .* only the 2 inputs"):
        samples(write("1.5,2.25,3\n", "new.csv"), data)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a_TRAIN.txt"])
@pytest.mark.parametrize("width", [3, 30])
def test_with_no_header_the_first_column_is_not_guessed_to_be_the_target(name, width, write, rng):
    values = np.c_[rng.integers(17, size=100), rng.random((100, width)), rng.integers(2, size=100)]
    with pytest.raises(ValueError, match="--target"):
        read(write(lines(values, "\t"), name))


@pytest.mark.parametrize("width", [2, 30])
def test_columns_on_different_scales_are_no_signal(width, write, rng):
    values = np.c_[np.arange(50) % 2, rng.normal(0.2, 0.05, (50, width))]
    if width > 2:
        assert read(write(lines(values))).sample_shape == (1, width)
    values[:, 1] *= 25e6
    data = read(write(lines(values)), target="1")
    np.testing.assert_array_equal(data.images, values[:, 1:].astype(np.float32))


@pytest.mark.parametrize("separator", [" ", ",", "\t"])
def test_a_row_that_lost_a_cell(separator, write):
    rows = [["label", "a", "b"], *(["xy"[row % 2], row + 0.5, 1.5] for row in range(9))]
    del rows[4][1]
    with pytest.raises(ValueError, match="row 5: there are 2 cells"):
        read(write(lines(rows, separator)))


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_point_that_may_group_thousands(separator, write):
    path = write(lines([["a", "label"], [987, "x"], ["1.234", "y"]], separator))
    with pytest.raises(ValueError, match=r"'1\.234'.*--decimal"):
        read(path)
    assert read(path, decimal=",").images.tolist() == [[987], [1234]]


def test_classes_that_differ_by_a_last_zero(write):
    names = [f"1.{number}" for number in range(1, 13)]
    data = read(write(lines([["a", "label"], *([0.5, n] for n in names)])), task="classification")
    assert [data.classes[label] for label in data.labels] == names
    again = read(write("a,label\n0.5,1.10\n", "new.csv"), like=trained_on(data))
    assert again.classes[again.labels[0]] == "1.10"


@pytest.mark.parametrize("target", ["hz", "y"])
def test_differences_that_float32_loses(target, write, rng):
    rows = np.c_[1e7 + rng.uniform(-0.4, 0.4, 30), rng.normal(size=30)]
    with pytest.raises(ValueError, match=r"'hz'.*float32.*subtract 10000000 "):
        read(write(lines([["hz", "y"], *rows])), target=target, task="regression")


@pytest.mark.parametrize("place", [1, 21])
def test_a_row_that_sums_the_rest(place, write, rng):
    values = rng.integers(50, 500, (20, 3))
    rows = [["shop", "a", "b", "y"], *([i + 1, *row] for i, row in enumerate(values))]
    rows.insert(place, ["All shops", values[:, 0].mean(), *values[:, 1:].sum(axis=0)])
    with pytest.warns(UserWarning, match=f"row {place + 1} is the sum of the others"):
        data = read(write(lines(rows)), task="regression")
    np.testing.assert_array_equal(np.hstack([data.images, data.labels]), values)


@pytest.mark.parametrize(("low", "high"), [(3000, 6000), (5, 1300), (-900, 900)])
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_a_file_in_another_unit(low, high, factor, write, rng):
    def save(masses, name):
        return write(lines([["mass", "label"], *([m, "xy"[int(m > 0)]] for m in masses)]), name)

    data = read(save(rng.uniform(low, high, 200), "old.csv"))
    new = rng.uniform(low, high, 20)
    with pytest.raises(ValueError, match=r"'mass'.*unit"):
        samples(save(new * factor, "new.csv"), data)
    assert len(samples(save([*new, low / 1000], "new.csv"), data)[0]) == 21


@pytest.mark.parametrize("gap", ["", "NA", "N/A", "?"])
@pytest.mark.parametrize("task", ["classification", "regression"])
def test_gaps_stay_among_the_inputs_and_rows_with_no_target_go(gap, task, write):
    rows = [[gap, 0], [1.5, gap], *([row / 4, row % 2] for row in range(9))]
    data = read(write(lines([["a", "label"], *rows])), task=task)
    np.testing.assert_array_equal(data.images[:, 0], [np.nan, *(row / 4 for row in range(9))])
    assert data.labels.ravel().tolist() == [0, *(row % 2 for row in range(9))]
    assert "1 row with no target" in describe({"all": data})


@pytest.mark.parametrize("word", ["None", "NA", "null"])
def test_a_common_word_for_nothing_is_a_class(word, write):
    rows = [["a", "label"], *([row / 4, [word, "mild"][row % 2]] for row in range(40))]
    data = read(write(lines(rows)))
    assert sorted(data.classes) == sorted([word, "mild"])
    few = write(lines(rows[:2] + rows[2::2]), "few.csv")
    assert (len(read(few)), len(read(few, like=trained_on(data)))) == (20, 21)


def test_a_contests_test_file_with_no_header(write):
    write(lines(row[:3] for row in ROWS), "test.csv")
    with pytest.warns(UserWarning, match="test.csv has no targets"):
        assert "held-out" in load("table", write(lines(ROWS), "train.csv"), "test", target=4).name


@pytest.mark.parametrize("header", ["", "a,b,c\n"])
@pytest.mark.parametrize("row", ["inf,2,0", "1,-Inf,1", "inf,inf,inf"])
def test_infinity_in_the_first_row_is_neither_a_header_nor_units(header, row, write):
    path = write(f"{header}{row}\n3.5,1,0\n0.5,7,1\n2.5,4,1\n")
    with pytest.raises(ValueError, match=f"row {1 + bool(header)}, column"):
        read(path, target="c" if header else "3", task="regression")


@pytest.mark.parametrize("form", [{"index": False}, {}, {"index": False, "header": False}])
def test_pandas_header_of_one_column_is_no_reading(form, tmp_path, rng):
    pandas, signals = pytest.importorskip("pandas"), 1013 + rng.random((2, 3, 12))
    for label, number in np.ndindex(2, 3):
        path = tmp_path / f"{'ab'[label]}_{number}.csv"
        pandas.Series(signals[label, number]).to_csv(path, **form)
    np.testing.assert_array_equal(read(tmp_path).images, np.float32(signals).reshape(6, 1, 12))


def test_among_logs_with_no_header_a_first_0_is_a_reading(tmp_path, rng):
    signals = rng.random((2, 3, 12)).round(3)
    signals[1, 1, 0] = 0
    for label, number in np.ndindex(2, 3):
        np.savetxt(tmp_path / f"{'ab'[label]}_{number}.csv", signals[label, number], "%g")
    np.testing.assert_array_equal(read(tmp_path).images, np.float32(signals).reshape(6, 1, 12))
