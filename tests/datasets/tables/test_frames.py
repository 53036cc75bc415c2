"""Data frames give the samples that their CSV files give."""

import datetime

import numpy as np
import pytest

from nplayers.datasets.tables.frames import frame_dataset, frame_rows, is_frame
from tests.support.tables import decoded, lines, read

pytestmark = pytest.mark.filterwarnings("error")

COLUMNS = {
    "id": list(range(24)),
    "mass": [0.5, None, 2.25, 7.0] * 6,
    "legs": [2, 4, None] * 8,
    "colour": ["red", None, "blue", "None"] * 6,
    "tame": [True, False, None] * 8,
    "seen": [datetime.datetime(2024, 1, 1 + row) for row in range(24)],
}
LABELS = ["x", "y", "y", "x", "x", "y", "x", None] * 3


@pytest.fixture(params=["pandas", "nullable pandas", "polars"])
def make(request):
    library = pytest.importorskip(request.param.split()[-1])
    if "nullable" in request.param:
        return lambda columns: library.DataFrame(columns).convert_dtypes()
    return library.DataFrame


def test_a_frame_is_read_as_its_file_is(make, write):
    rows = zip(*COLUMNS.values(), LABELS, strict=True)
    cells = (["" if cell is None else cell for cell in row] for row in rows)
    expected = read(write(lines([[*COLUMNS, "label"], *cells])))
    data = frame_dataset(make(COLUMNS), make({"label": LABELS})["label"])
    assert decoded(data)[:2] == [[0.5, 2, "red", 1], [None, 4, None, 0]]
    assert (decoded(data), data.classes, data.split_by) == (decoded(expected), ["x", "y"], "seen")
    np.testing.assert_array_equal(data.labels, expected.labels)
    np.testing.assert_array_equal(data.times, expected.times)


def test_columns_are_matched_by_name(make):
    data = frame_dataset(make(COLUMNS), np.arange(24) / 2, task="regression")
    new = make({"tame": [False], "Colour": ["teal"], "x": ["?"], "legs": [3], "mass": [1.5]})
    expected = [[1.5, 3, np.nan, 0]]
    np.testing.assert_array_equal(frame_rows(new, data.preprocessing), expected)
    again = frame_dataset(new, [1.0], task="regression", like=data.preprocessing)
    np.testing.assert_array_equal(again.images, expected)
    assert again.preprocessing == data.preprocessing
    with pytest.raises(ValueError, match="no column 'legs'"):
        frame_rows(make({"mass": [1.5]}), data.preprocessing)
    assert frame_rows(make({"b": [1], "a": [True]}), None).tolist() == [[1, 1]]
    assert (is_frame(new), is_frame(data), is_frame(data.images)) == (True, False, False)


def test_numbers_of_a_categorical_type_are_categories():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"zone": pandas.Categorical([10, 2, None] * 4)})
    data = frame_dataset(frame, [0, 1] * 6)
    assert decoded(data) == [["10"], ["2"], [None]] * 4
    assert frame_rows(pandas.DataFrame({"zone": [2.0]}), data.preprocessing).tolist() == [[1]]
