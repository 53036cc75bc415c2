import numpy as np
import pytest

from nplayers.datasets import Dataset, balanced_split, batches, check_classes, load, pad_signals
from nplayers.datasets.statistics import target_statistics


def test_regression_targets_follow_their_samples(rng):
    inputs = rng.normal(size=(20, 3))
    data = Dataset(inputs, 1e6 + inputs[:, 0], task="regression")
    assert (data.labels.shape, data.classes) == ((20, 1), ["0"])
    np.testing.assert_allclose(target_statistics(data), [[data.labels.mean()], [data.labels.std()]])
    train, held_out = balanced_split(data, 0.2)
    assert (len(train), len(held_out)) == (16, 4)
    for batch in batches(train, 5, shuffle=True):
        np.testing.assert_array_equal(batch.labels, 1e6 + batch.inputs[:, :1])


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (["a", None], "classification", "label of sample 1 is missing"),
        (["a", np.nan], "classification", "label of sample 1 is missing"),
        (np.array(["a", np.nan]), "classification", "label of sample 1 is missing"),
        ([0, None], "classification", "label of sample 1 is missing"),
        ([1, -1], "classification", "astype"),
        ([1, 0.5], "classification", "regression"),
        ([1, np.nan], "regression", "sample 1 is not a finite"),
        (["a", "b"], "regression", "must be numbers"),
        ([[0, 1], [2, 0]], "multilabel", "sample 1 is not from 0 to 1"),
        ([0, 1], "ranking", "the task is one of"),
    ],
)
def test_bad_targets_are_named(labels, task, message):
    with pytest.raises(ValueError, match=message):
        Dataset(np.zeros((2, 3)), labels, task=task)


def test_labels_from_1_leave_an_empty_class():
    with pytest.warns(UserWarning, match="class '0'.*count from 0"):
        check_classes(Dataset(np.zeros((2, 3)), [1, 2]))


def test_mixed_columns_and_unequal_signals():
    assert Dataset(np.array([[0.5, True]], object), [0]).images.tolist() == [[0.5, 1]]
    with pytest.raises(ValueError, match="sample 0, column 1, holds 'x'"):
        Dataset(np.array([[0.5, "x"]], object), [0])
    signals = [np.arange(2), np.arange(3)]
    for form in (signals, np.array(signals, object)):
        with pytest.raises(ValueError, match=r"differ in length.*pad_signals"):
            Dataset(form, [0, 1])
    assert pad_signals(signals).tolist() == [[[0, 1, 1]], [[0, 1, 2]]]


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_an_npz_for_another_task(task, tmp_path, rng):
    targets = rng.integers(2, size=(10, 2))
    np.savez(tmp_path / "a.npz", x=targets * 3.0, y=targets, classes=["p", "q"])
    test = load("npz", tmp_path / "a.npz", "test", task=task)
    assert (test.task, test.classes, len(test)) == (task, ["p", "q"], 2)
    np.testing.assert_array_equal(test.images, 3 * test.labels)


def test_a_split_of_very_many_classes():
    data = Dataset(np.zeros((200_000, 1)), np.arange(200_000) // 2)
    train, held_out = balanced_split(data, 0.25)
    assert (len(np.unique(train.labels)), len(held_out)) == (100_000, 50_000)


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_complex_targets_are_refused(task):
    with pytest.raises(ValueError, match="not complex128"):
        Dataset(np.zeros((2, 3)), [1j, 0], task=task)
