"""Which columns are inputs, which are categories, and which split the rows."""

import datetime
import warnings

import numpy as np
import pytest

from nplayers.datasets import describe, load
from nplayers.datasets.splits import BY_POSITION
from nplayers.datasets.tables import schema
from tests.support.tables import decoded, lines, read, samples, trained_on

pytestmark = pytest.mark.filterwarnings("error")

ROWS = range(60)
DAYS = [datetime.date(2023, 12, 1) + datetime.timedelta(3 * (7 * row % 60)) for row in ROWS]


def table(**columns):
    levels = {"level": [row * row % 61 + row / 64 for row in ROWS]}
    columns = levels | columns | {"label": ["ab"[row % 3 > 0] for row in ROWS]}
    return lines([columns, *zip(*columns.values(), strict=True)], ";").replace(".", ",")


def role(data, name):
    kinds = dict(zip(data.columns, data.preprocessing["table"]["categories"], strict=True))
    found = ["number" if kinds[name] is None else "category"] if name in kinds else []
    found += ["time" if data.groups is None else "group"] * (data.split_by == name)
    return " and ".join(found) or "left out"


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("sold", DAYS, "time"),
        ("sold", [f"{day:%Y%m%d}" for day in DAYS], "time"),
        ("TIMESTAMP", [1_700_000_000 + 60 * row for row in ROWS], "time"),
        ("sold", ["2024-02-30", "soon", *DAYS[2:]], "time"),
        ("date", [f"{2000 + row // 4}Q{row % 4 + 1}" for row in ROWS], "time"),
        ("user_id", [10**18 + row // 4 for row in ROWS], "group"),
        ("seat", [f"{row % 11}{'AB'[row % 2]}" for row in ROWS], "category"),
        ("set", ["test", "control"] * 30, "category"),
        ("date_of_birth", DAYS, "left out"),
        ("batch", DAYS[:4] * 15, "category"),
        ("t", range(100, 160), "time"),
        ("time", [row % 20 / 50 for row in ROWS], "number"),
        ("Year", [2000 + row % 7 for row in ROWS], "number and time"),
        ("year", [2000 + row % 4 for row in ROWS], "number"),
        ("Subject No", [row // 15 for row in ROWS], "group"),
        ("CUSTOMERID", [f"c{row // 4}" for row in ROWS], "group"),
        ("plotId", [row // 4 for row in ROWS], "group"),
        ("plot_id", [row % 5 for row in ROWS], "number"),
        ("PatientID", [900 - 7 * row for row in ROWS], "left out"),
        ("record", [1000 + row * row for row in ROWS], "left out"),
        ("nth", [7 * row % 60 + 1 for row in ROWS], "left out"),
        ("remark", [f"word {row % 31}" for row in ROWS], "left out"),
        ("colour", [f"word {row % 30}" for row in ROWS], "category"),
        ("wait", ["1 min", "15 min"] * 30, "category"),
        ("doors", ["2", "3", "4", "5more"] * 15, "category"),
        ("ID_mm", [row / 8 for row in ROWS], "number"),
        ("age_at_exam_date", [20 + row / 8 for row in ROWS], "number"),
        ("price", [100_000 + 937 * row for row in ROWS], "number"),
        ("price", [f"${row * row}.50" for row in ROWS], "number"),
        ("number of rooms", [row * row % 13 for row in ROWS], "number"),
        ("acid", [row * row % 29 for row in ROWS], "number"),
        ("nothing", [""] * 60, "left out"),
    ],
)
def test_a_columns_role(name, values, expected, write):
    data = read(write(table(**{name: values})))
    assert role(data, name) == expected
    assert name in describe({"all": data})


def test_the_user_has_the_last_word(write):
    path = write(table(subject=[row // 6 for row in ROWS], zone=[1, 5, 9, 12] * 15, sold=DAYS))
    for options, expected in [
        ({}, ["group", "number", "left out"]),
        ({"ignore": ["subject", "zone"]}, ["group", "left out", "left out"]),
        ({"categorical": "subject,zone"}, ["category", "category", "time"]),
        ({"split_by": "zone"}, ["left out", "group", "left out"]),
        ({"split_by": "SOLD"}, ["left out", "number", "time"]),
        ({"split_by": "random", "include": "sold"}, ["left out", "number", "number"]),
    ]:
        data = read(path, **options)
        assert [role(data, name) for name in ("subject", "zone", "sold")] == expected
        np.testing.assert_array_equal(samples(path, data)[0], data.images)
    for options in [{"split_by": "label"}, {"include": "zone", "ignore": "zone"}]:
        with pytest.raises(ValueError, match=r"--split-by|--ignore"):
            read(path, **options)


def test_one_column_splits(write):
    groups = {"user": [r // 6 for r in ROWS], "device": [r % 7 for r in ROWS]}
    assert read(write(table(lot_id=[r % 11 for r in ROWS], **groups))).split_by == "device"
    assert read(write(table(id=[0, *range(59)], sold=DAYS))).split_by == "sold"


@pytest.mark.parametrize(
    ("name", "values"),
    [("degrees", range(20, 80)), ("kind", [7 * (row % 3 > 0) for row in ROWS])],
)
def test_a_column_that_may_give_the_answer_away_needs_a_word(name, values, write):
    path = write(table(**{name: values}))
    with pytest.raises(ValueError, match=f"--ignore {name}.*--include {name}"):
        read(path)
    assert read(path, ignore=name).columns == ["level"]
    assert read(path, include=name).images[:, 1].tolist() == list(values)


@pytest.mark.parametrize(
    "form", ["%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y 1:05 PM", "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT08:00Z"]
)
def test_time_runs_forwards_however_dates_are_written(form, write):
    path = write(table(sold=[day.strftime(form) for day in DAYS]))
    np.testing.assert_array_equal(np.argsort(read(path).times), np.argsort(DAYS))
    assert load("table", path).times.max() < load("table", path, "test").times.min()


def test_dates_that_may_start_with_the_day_or_the_month(write):
    with pytest.raises(ValueError, match=r"day or with the month.*--split-by"):
        read(write(table(sold=[f"{row % 12 + 1}/{row // 12 + 1}/2024" for row in ROWS])))
    with pytest.raises(ValueError, match=r"known format.*--split-by"):
        read(write(table(date=[f"week {row % 12} of 2024" for row in ROWS])))
    monthly = [f"1/{row % 12 + 1}/{2020 + row // 12}" for row in ROWS]
    assert (np.diff(read(write(table(sold=monthly))).times) > 0).all()


def test_a_fault_among_numbers_does_not_make_them_categories(write):
    path = write(table(mass=["err", *(row % 25 for row in ROWS[1:])]))
    with pytest.raises(ValueError, match=r"row 2, column 'mass': 'err'.*--categorical"):
        read(path)


def test_measurements_that_share_a_unit_are_numbers(write):
    data = read(write(table(length=[f"{row}.5 mm" for row in ROWS])))
    assert data.images[:, 1].tolist() == [row + 0.5 for row in ROWS]
    assert samples(write("level,length\n1,3mm\n1,4\n", "new.csv"), data)[0][:, 1].tolist() == [3, 4]
    with pytest.raises(ValueError, match="'3 cm' is not a number"):
        samples(write("level,length\n1,3 cm\n", "new.csv"), data)


def test_categories_gaps_and_unseen_names(write):
    colours = ["red", "Red", "red", "None", "blue", "?"] * 9 + ["NA", "", "teal", *["blue"] * 3]
    data = read(write(table(colour=colours)))
    assert data.preprocessing["table"]["categories"] == [None, ["None", "blue", "red"]]
    np.testing.assert_array_equal(data.images[:6, 1], [2, 2, 2, 0, 1, np.nan])
    new = write("colour,level\nRED,\nteal,N/A\nblue,?\n,7\n", "new.csv")
    expected = [[np.nan, 2], [np.nan, np.nan], [np.nan, 1], [7, np.nan]]
    np.testing.assert_array_equal(samples(new, data)[0], expected)


def test_the_stored_names_are_the_commonest_of_the_training_rows(write, monkeypatch):
    path = write(table(subject=[r // 6 for r in ROWS], town=[f"town {r // 6}" for r in ROWS]))
    train, test = (load("table", path, split) for split in ("train", "test"))
    assert train.preprocessing == test.preprocessing
    towns = [f"town {subject}" for subject in sorted(set(train.groups))]
    assert train.preprocessing["table"]["categories"][1] == towns
    assert np.isnan(test.images[:, 1]).all()
    monkeypatch.setattr(schema, "MAX_CATEGORIES", 2)
    data = read(write(table(town=list("zzzyyxww" + "zy") * 6)))
    assert data.preprocessing["table"]["categories"][1] == ["y", "z"]


def test_files_and_a_column_of_splits_come_before_the_rule(write):
    splits = ["train", "train", "test", "valid"] * 15
    path = write(table(subject=[row // 6 for row in ROWS], split=splits))
    assert [len(load("table", path, split)) for split in ("train", "val", "test")] == [30, 15, 15]
    write(table(subject=[row // 6 for row in ROWS], town=["p", "q"] * 30), "test.csv")
    given = write(table(subject=[row // 6 for row in ROWS], town=["q", "r"] * 30), "train.csv")
    assert [row[1] for row in decoded(load("table", given, "test"))] == [None, "q"] * 30
    for each in (path, given):
        train, test = (load("table", each, s, split_by="subject") for s in ("train", "test"))
        assert len(train) == 4 * len(test)
        assert not {*train.groups} & {*test.groups}
        assert "split" not in train.columns


def test_windows_stay_within_a_subject(write):
    rows = ([row % 3, row % 3 + row / 1000, "ab"[row // 30 % 2]] for row in range(300))
    data = read(write(lines([["subject", "x", "label"], *rows])), window=8)
    subjects = data.images[:, 0].astype(int)
    assert (subjects == data.groups.astype(int)[:, None]).all()
    assert (np.diff(data.images) > 0).all()


def test_a_model_without_categories_reads_and_splits_as_it_was_trained(write):
    path = write(table(degrees=range(20, 80), subject=[row // 6 for row in ROWS]))
    old = trained_on(read(path, ignore="degrees"))
    old.preprocessing = {"table": {"columns": ["level", "degrees"], "targets": ["label"]}}
    test = load("table", path, "test", like=old)
    assert (test.columns, test.split_by, test.groups) == (["level", "degrees"], BY_POSITION, None)
    assert "categories" not in test.preprocessing["table"]
    with pytest.raises(ValueError, match="row 2, column 'level': the value is missing"):
        samples(write("level,degrees\n,30\n", "new.csv"), test)


@pytest.mark.parametrize("extra", ["none", "subject", "sold"])
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_rows_and_columns_has_no_say(extra, seed, write):
    rng, count = np.random.default_rng(seed), 150
    columns = {
        "id": np.arange(count),
        "size": np.where(rng.random(count) < 0.1, "", rng.normal(size=count).round(4).astype(str)),
        "mass": rng.normal(size=count).round(4),
        "town": rng.choice(["Ely", "ely", "Rye", "NA", *"abcdefghijklmnopqrstuvwxyz"], count),
        "label": rng.choice(["x", "y", "z", ""], count),
        extra: {"subject": rng.integers(25, size=count), "sold": rng.choice(DAYS, count)}.get(
            extra, np.ones(count)
        ),
    }
    cells = np.array([column.astype(str) for column in columns.values()]).T
    rows, order = rng.permutation(count), rng.permutation(len(columns))
    first = write(lines([columns, *cells]), "first.csv")
    second = write(lines([np.array(list(columns))[order], *cells[rows][:, order]]), "second.csv")

    def held(data):
        by_name = [dict(zip(data.columns, row, strict=True)) for row in decoded(data)]
        pairs = zip(by_name, data.labels, strict=True)
        return sorted(f"{sorted(row.items())} {label}" for row, label in pairs)

    train = load("table", first)
    for split in ("train", "test"):
        expected = held(load("table", first, split))
        assert held(load("table", second, split)) == expected
        assert held(load("table", second, split, like=trained_on(train))) == expected
    np.testing.assert_array_equal(samples(second, train)[0], samples(first, train)[0][rows])


@pytest.mark.parametrize(
    ("name", "target", "task", "shape", "categorical"),
    [
        ("adult-train.csv", "15", None, (48_842, 14), 8),
        ("german-credit.csv", "21", None, (1000, 20), 13),
        ("mpg.csv", "mpg", "regression", (398, 7), 1),
        ("penguins.csv", "sex", None, (333, 6), 2),
    ],
)
def test_published_tables_need_only_their_target(name, target, task, shape, categorical, test_data):
    with warnings.catch_warnings(action="ignore"):  # Adult's test file spells its classes otherwise
        data = read(test_data / "tables" / name, target=target, task=task)
    lists = data.preprocessing["table"]["categories"]
    assert (data.images.shape, len(lists) - lists.count(None)) == (shape, categorical)


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_scikit_learns_tables_as_pandas_saves_them(name, tmp_path):
    pytest.importorskip("pandas")
    bundle = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")(as_frame=True)
    bundle.frame.to_csv(tmp_path / "data.csv")
    data = read(tmp_path / "data.csv", task="regression" if name == "diabetes" else None)
    np.testing.assert_array_equal(data.images, bundle.data.to_numpy(np.float32))
