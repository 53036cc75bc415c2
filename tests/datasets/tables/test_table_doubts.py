"""Tables that could give a confident wrong number."""

import numpy as np
import pytest

from nplayers.datasets import Dataset, check_splits, load
from tests.support.tables import lines, read, samples, trained_on

pytestmark = pytest.mark.filterwarnings("error")


def test_a_doubtful_mark_is_judged_by_the_training_file(write):
    data = read(write("a;label\n1.200,5;x\n900;y\n"))
    with pytest.raises(ValueError, match="--decimal"):
        samples(write("a;note\n1.250;new\n", "new.csv"), data)
    assert samples(write("a\tnote\n1,250\tnew\n", "new.csv"), data)[0].tolist() == [[1.25]]
    assert samples(write("a,note\n1.250,new\n", "new.csv"), data)[0].tolist() == [[1.25]]


def test_values_in_another_unit_are_questioned(write):
    data = read(write("pressure,label\n101300,x\n99800,y\n"))
    assert samples(write("pressure\n98000\n", "new.csv"), data)[0].tolist() == [[98000]]
    with pytest.warns(UserWarning, match="1 of 2 values of 'pressure', such as 1013, are far"):
        samples(write("pressure\n100000\n1013\n", "new.csv"), data)


def test_truth_values_in_other_languages(write):
    assert read(write("a;label\nWAHR;x\nFAUX;y\n")).images.tolist() == [[1], [0]]


def test_plus_and_minus_are_classes(write):
    assert read(write("a,label\n3,+\n1,-\n")).classes == ["+", "-"]
    assert read(write("a,label\n3,0\n1,-\n")).classes == ["0"]


def test_one_hot_columns_in_another_case_and_order(write):
    path = write("a,cat,dog\n3,1,0\n1,0,1\n", "train.csv")
    write("a,DOG,Cat\n2,1,0\n", "test.csv")
    test = load("table", path, "test", target="cat,dog")
    assert (test.classes, test.labels.tolist()) == (["cat", "dog"], [1])


def test_an_input_is_never_scored_as_the_target(write):
    path = write("a,b,y\n3,1,0.5\n1,7,1.5\n")
    like = trained_on(read(path, task="regression"))
    with pytest.raises(ValueError, match="'b' is one of the model's inputs"):
        read(path, target="b", like=like)


def test_headers_that_look_like_something_else(write):
    data = read(write("# label,a\nx,1.5\ny,0.5\n"))
    assert (data.columns, data.classes) == (["a"], ["x", "y"])
    assert read(write("Fruit, Kent\nweight,label\n3,x\n1,y\n")).columns == ["weight"]
    data = read(write("2019,2020\n1.5,2\n0.5,7\n"), target="2020", task="regression")
    assert (data.columns, data.labels.tolist()) == (["2019"], [[2], [7]])
    spectra = lines(
        [[850, 852, 854, "kind"], *([1.5, 0.5, 2.5, "ab"[row % 2]] for row in range(10))]
    )
    with pytest.raises(ValueError, match="--target: its columns are 850, 852, 854, kind"):
        read(write(spectra))


@pytest.mark.parametrize("end", ["Total,8,9\nAverage,2,2.25\n", "Gesamtergebnis,8,9\n", ",8,9\n"])
def test_totals_are_never_a_sample_in_silence(end, write):
    path = write("who,a,y\np,1,2\nq,4,5\nr,1,1\ns,2,1\n" + end)
    with pytest.warns(UserWarning, match="closing row|sum of the others"):
        assert len(read(path, ignore="who", task="regression")) == 4


def test_whether_new_signals_have_labels_in_front(write):
    data = read(write("1.5\t5\t6\t7\n2.5\t8\t9\t4\n", "A_TRAIN.tsv"), task="regression")
    assert samples(write("1\t2\t3\n", "X_TEST.tsv"), data)[0].tolist() == [[[1, 2, 3]]]
    with pytest.warns(UserWarning, match="left out as labels|padded"):
        inputs, _ = samples(write("9.5\t1\t2\t3\n8.5\t4\t5\n", "new.tsv"), data)
    assert inputs.tolist() == [[[1, 2, 3]], [[4, 5, 5]]]


def test_channels_of_unequal_length_are_reported(write):
    path = write("@classLabel true 1 2\n@data\n1,2,3:4:1.0\n1,2,3:4,5,6:2.0\n", "x.ts")
    with pytest.warns(UserWarning, match="1 of 2 signals have channels of unequal length"):
        assert read(path).images[0].tolist() == [[1, 2, 3], [4, 4, 4]]


def test_copied_rows_are_counted_unless_chance_explains_them(rng):
    def splits(rows):
        labels = np.arange(100) % 2
        return {"train": Dataset(rows, labels), "test": Dataset(rows[:10], labels[:10])}

    with pytest.warns(UserWarning, match="10 of the 10 test samples are copies"):
        check_splits(splits(rng.normal(size=(100, 4))))
    check_splits(splits(rng.integers(2, size=(100, 4)).astype(float)))


def test_a_byte_order_mark_in_a_named_encoding(write):
    path = write("\ufeffa\tlabel\n3\tx\n1\ty\n", encoding="utf-16-le")
    assert read(path, encoding="utf-16-le").columns == ["a"]
