import numpy as np
import pytest

from nplayers.datasets import Dataset, balanced_split, channel_statistics, load
from nplayers.datasets.dataset import as_dataset
from tests.support.layouts import pictures


@pytest.mark.parametrize("shape", [(5,), (2, 9), (3, 4, 4), (1, 3, 4, 5)])
def test_a_pair_of_any_rank_is_taken_without_a_copy(shape, rng):
    inputs = rng.normal(size=(6, *shape))
    data = as_dataset((inputs, [0, 2, 1, 0, 2, 1]))
    assert data.images is inputs
    assert (len(data), data.sample_shape, data.classes) == (6, shape, ["0", "1", "2"])
    assert data.labels.dtype == np.int64


def test_other_integers_become_floats_unscaled():
    data = Dataset(np.array([[-300, 2000]], np.int16), [0])
    assert data.dtype == np.float32
    assert data.images.tolist() == [[-300, 2000]]


@pytest.mark.parametrize(
    ("labels", "classes", "numbers", "names"),
    [
        (["walk", "run", "walk"], None, [1, 0, 1], ["run", "walk"]),
        (["walk", "run", "walk"], ["walk", "sit", "run"], [0, 2, 0], ["walk", "sit", "run"]),
        ([[1.0], [0.0], [1.0]], None, [1, 0, 1], ["0", "1"]),
        ([True, False, True], ["no", "yes"], [1, 0, 1], ["no", "yes"]),
        (np.array([10, 2, 0], object), None, [10, 2, 0], [str(i) for i in range(11)]),
    ],
)
def test_labels_in_their_usual_forms(labels, classes, numbers, names):
    data = Dataset(np.zeros((3, 2)), labels, classes)
    assert (data.labels.tolist(), data.classes) == (numbers, names)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        ([0, -1], None, "label -1 of sample 1"),
        ([0, 2], ["a", "b"], "label 2 of sample 1"),
        ([0, 0.5], None, "label 0.5"),
        ([0, np.nan], None, "label nan"),
        ([0, 10**12], None, "label 1000000000000"),
        (["a", "c"], ["a", "b"], "'c'"),
        (np.eye(2), None, "argmax"),
        ([0], None, "2 samples but 1 labels"),
    ],
)
def test_bad_labels_are_named(labels, classes, message):
    with pytest.raises(ValueError, match=message):
        Dataset(np.zeros((2, 3)), labels, classes)


def test_what_is_not_a_pair_is_refused():
    with pytest.raises(TypeError, match="pair"):
        as_dataset(np.zeros((2, 3)))


def test_subsets_nest_and_share_memory():
    images = pictures(10, (1, 2, 2))
    subset = Dataset(images, np.arange(10)).subset([9, 7, 5, 3]).subset(slice(1, 3))
    images[7] = 0
    assert subset.labels.tolist() == [7, 5]
    np.testing.assert_array_equal(subset.images, images[[7, 5]])
    np.testing.assert_array_equal(subset.take([1]), images[[5]])
    assert len(subset.subset([])) == 0


def numbered(counts):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    return Dataset(np.arange(len(labels), dtype=float)[:, None], labels)


@pytest.mark.parametrize(
    ("counts", "size", "held_out"),
    [
        ([5000] * 10, 10_000, [1000] * 10),
        ([900, 90, 10], 0.1, [90, 9, 1]),
        ([1, 1, 8], 0.5, [0, 0, 5]),
        ([7, 0, 3], 3, [2, 0, 1]),
        ([4, 4], 0, [0, 0]),
    ],
)
def test_balanced_split_keeps_proportions(counts, size, held_out):
    train, validation = balanced_split(numbered(counts), size, seed=1)
    assert np.bincount(validation.labels, minlength=len(counts)).tolist() == held_out
    assert sorted([*train.images[:, 0], *validation.images[:, 0]]) == list(range(sum(counts)))


def test_balanced_split_depends_on_the_seed_alone():
    first, again, other = (balanced_split(numbered([50, 50]), 20, s)[1].images for s in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("size", [-1, 7, 2.5, np.nan])
def test_balanced_split_refuses_impossible_sizes(size):
    with pytest.raises(ValueError, match="from 0 to 6"):
        balanced_split(numbered([4, 4]), size)


def test_statistics_match_numpy(rng):
    images = pictures(100)
    for inputs, seen in [(images, images / 255), *[(1e9 + rng.normal(size=(50, 4)),) * 2]]:
        mean, std = channel_statistics((inputs, np.zeros(len(inputs))))
        axes = (0, *range(2, inputs.ndim))
        np.testing.assert_allclose(mean, seen.mean(axes), rtol=1e-10)
        np.testing.assert_allclose(std, seen.std(axes), rtol=1e-10)


def test_a_constant_channel_can_be_divided_by():
    assert channel_statistics((np.full((9, 1, 3), 0.1), np.zeros(9))) == ([0.1], [1.0])


def test_shapes_is_seeded_balanced_and_called_generated():
    train, again = (load("shapes", size=100) for _ in range(2))
    assert (train.images.shape, train.dtype) == ((100, 3, 32, 32), np.uint8)
    assert np.bincount(train.labels).tolist() == [10] * 10
    assert train.generated
    assert "generated" in repr(train)
    assert np.array_equal(train.images, again.images)
    for other in (load("shapes", size=100, seed=1), load("shapes", split="test", size=100)):
        assert not np.array_equal(train.images, other.images)


def test_shapes_can_be_told_apart_by_a_linear_map():
    def features(data):
        pooled = data.images.reshape(-1, 3, 8, 4, 8, 4).mean((1, 3, 5)).reshape(-1, 64)
        return np.column_stack([pooled, np.ones(len(data))])

    train, test = load("shapes", size=1000), load("shapes", split="test", size=300)
    weights = np.linalg.lstsq(features(train), np.eye(10)[train.labels])[0]
    assert np.mean((features(test) @ weights).argmax(1) == test.labels) > 0.4


def test_unknown_names_and_options_list_the_known_ones():
    with pytest.raises(ValueError, match="cifar10, cifar100"):
        load("cifar-ten")
    with pytest.raises(ValueError, match=r"no option colour.*size, seed"):
        load("shapes", colour=True)


def test_like_refuses_a_path():
    with pytest.raises(TypeError, match=r"nplayers\.load .* not str"):
        load("shapes", like="model.h5")
