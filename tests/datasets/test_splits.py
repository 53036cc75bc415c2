"""The one splitter: groups stay whole, time runs forwards, and equal samples stay on one side."""

import numpy as np
import pytest

from nplayers.datasets import Dataset, balanced_split
from nplayers.datasets.splits import folds


def rows(data):
    return sorted(map(tuple, np.column_stack([data.images, data.labels]).tolist()))


def subjects(rng, count=30):
    groups = np.repeat(np.arange(count), rng.integers(3, 12, count))
    return Dataset(rng.normal(size=(len(groups), 3)), groups % 3, groups=[f"s{g}" for g in groups])


@pytest.mark.parametrize("seed", range(10))
def test_groups_stay_whole_and_classes_in_proportion(seed):
    data = subjects(np.random.default_rng(seed))
    train, held_out = balanced_split(data, 0.2, seed)
    assert not set(train.groups) & set(held_out.groups)
    assert len(train) + len(held_out) == len(data)
    assert np.abs(np.bincount(held_out.labels) - 0.2 * np.bincount(data.labels)).max() <= 6.5


@pytest.mark.parametrize(("groups", "labels"), [([0] * 8, [0, 1] * 4), ([0, 1] * 4, [0, 1] * 4)])
def test_too_few_groups_are_refused(groups, labels, rng):
    with pytest.raises(ValueError, match=r"too few.*--split-by random"):
        balanced_split(Dataset(rng.random((8, 2)), labels, groups=groups), 0.2)


def test_two_groups_are_enough(rng):
    data = Dataset(rng.random((8, 2)), [0, 1] * 4, groups=[0] * 4 + [1] * 4)
    assert [len(set(part.groups)) for part in balanced_split(data, 0.2)] == [1, 1]


@pytest.mark.parametrize("shape", [(2,), (40,), (1, 8, 8)])
def test_equal_samples_stay_on_one_side(shape, rng):
    x = rng.random((100, *shape)).repeat(4, axis=0)
    train, held_out = balanced_split(Dataset(x, np.arange(400) // 4 % 2), 0.2)
    assert len(held_out) == 80
    assert not {each.tobytes() for each in train.images} & {e.tobytes() for e in held_out.images}


def test_copies_that_come_by_chance_are_split_like_any_rows(rng):
    x = rng.integers(3, size=(900, 2))
    _, held_out = balanced_split(Dataset(x, x[:, 0] > 0), 0.2)
    assert (len(held_out), len(np.unique(held_out.images, axis=0))) == (180, 9)


def test_time_runs_forwards_and_a_moment_stays_whole(rng):
    data = Dataset(rng.random((100, 2)), rng.random(100), task="regression")
    data.times = rng.permutation(np.arange(100.0) // 7)
    data.times[0] = np.nan
    train, held_out = balanced_split(data, 0.2)
    assert np.nanmax(train.times) < held_out.times.min() and abs(len(held_out) - 20) <= 4
    pairs = list(folds(data, 3))
    assert len(pairs) == 3 and all(np.nanmax(a.times) < b.times.min() for a, b in pairs)


@pytest.mark.parametrize("kind", ["distinct", "copies", "chance", "groups"])
def test_the_order_of_the_rows_has_no_say_and_the_seed_has(kind, rng):
    x = {"copies": rng.random((50, 3)).repeat(4, 0), "chance": rng.integers(3, size=(200, 2))}
    groups = np.arange(200) % 23 if kind == "groups" else None
    data = Dataset(x.get(kind, rng.random((200, 3))), rng.integers(2, size=200), groups=groups)
    held_out = rows(balanced_split(data, 0.2)[1])
    assert rows(balanced_split(data.subset(rng.permutation(200)), 0.2)[1]) == held_out
    assert rows(balanced_split(data, 0.2, seed=1)[1]) != held_out


@pytest.mark.parametrize("count", [2, 5, 30])
def test_folds_test_each_sample_once_and_keep_groups_whole(count, rng):
    pairs = list(folds(data := subjects(rng), count))
    assert sorted(row for _, test in pairs for row in rows(test)) == rows(data)
    for train, test in pairs:
        assert len(test) and len(train) + len(test) == len(data)
        assert not set(train.groups) & set(test.groups)
    with pytest.raises(ValueError, match="30 groups, too few for 31 folds"):
        list(folds(data, 31))
