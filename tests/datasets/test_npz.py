from types import SimpleNamespace

import numpy as np
import pytest

from nplayers import Program
from nplayers.datasets import MissingSplit, load
from nplayers.datasets.unlabeled import read_samples
from tests.support.layouts import pictures, save_picture


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.npz"


@pytest.mark.parametrize("shape", [(4,), (3, 50), (2, 3, 4, 5)])
def test_arrays_of_any_rank_are_split_reproducibly(shape, path, rng):
    x, y = rng.normal(size=(20, *shape)).astype(np.float32), np.arange(20) % 2
    np.savez_compressed(path, x=x, y=y, classes=["still", "moving"])
    train, test, everything = (load("npz", path, split) for split in ("train", "test", "all"))
    np.testing.assert_array_equal(everything.images, x, strict=True)
    assert np.bincount(test.labels).tolist() == [2, 2]
    assert sorted(np.concatenate([train.images, test.images]).flat) == sorted(x.flat)
    assert (train.classes, train.preprocessing) == (["still", "moving"], None)


@pytest.mark.parametrize("names", [("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("X_{}", "y_{}")])
def test_stored_splits_share_one_numbering(names, path):
    stored = {"train": ["a", "b", "c"], "val": ["b"], "test": ["c", "c"]}
    arrays = {names[1].format(split): labels for split, labels in stored.items()}
    arrays |= {names[0].format(split): np.ones((len(y), 2)) for split, y in stored.items()}
    np.savez(path, **arrays)
    assert [load("npz", path, s).labels.tolist() for s in stored] == [[0, 1, 2], [1], [2, 2]]
    assert len(load("npz", path, "all")) == 6


def test_a_folder_of_npy_files(tmp_path):
    for name in ("x_train", "y_train", "x_val", "y_val"):
        np.save(tmp_path / name, np.zeros((3, 1)))
    assert len(load("npz", tmp_path, "val")) == 3
    with pytest.raises(MissingSplit, match="only train and val"):
        load("npz", tmp_path, "test")


def test_pictures_as_keras_stores_them(path):
    colour = pictures(3, (3, 6, 6))
    for stored, expected in [(colour.transpose(0, 2, 3, 1), colour), (colour[:, 0], colour[:, :1])]:
        np.savez(path, x=stored, y=[[0], [1], [2]])
        np.testing.assert_array_equal(load("npz", path, "all").images, expected)
        assert load("npz", path, "all", image_size=4).sample_shape[1:] == (4, 4)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": [[1]], "arr_1": [0]}, "it holds arr_0, arr_1"),
        ({"x": [[1]]}, "it holds x"),
        ({"x": [[1]], "data": [[1]], "y": [0]}, "both data and x"),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, "sample 1 of x holds NaN"),
        ({"x": [[1], [2]], "y": [0, -1]}, "label -1"),
        ({"x": [[1], [2]], "y": [0]}, "2 samples but 1 labels"),
        ({"x": np.array([[print]]), "y": [0]}, "x.npy is not .* numbers or text"),
    ],
)
def test_faults_are_named(arrays, message, path):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=message):
        load("npz", path)


def test_only_pictures_can_be_resized(path):
    np.savez(path, x=np.ones((4, 2, 9)), y=[0, 1, 0, 1])
    with pytest.raises(ValueError, match="for uint8 images"):
        load("npz", path, image_size=4)


def test_splits_of_pixels_and_of_floats_are_not_joined(path):
    pixels = np.full((2, 4), 255, np.uint8)
    np.savez(path, x_train=pixels, y_train=[0, 1], x_test=pixels / 255, y_test=[0, 1])
    with pytest.raises(ValueError, match="scales differ"):
        load("npz", path, "all")


def test_damage_anywhere_is_one_error(path, tmp_path):
    np.savez(path, x=np.ones((2, 1)), y=[0, 1])
    np.save(tmp_path / "x.npy", np.ones((2, 1)))
    np.save(tmp_path / "y.npy", [0, 1])
    for file, given in [(path, path), (tmp_path / "x.npy", tmp_path)]:
        whole, refused = file.read_bytes(), 0
        for place in [*range(70), *range(len(whole) - 130, len(whole), 2)]:
            file.write_bytes(whole[:place] + b"(" + whole[place + 1 :])
            try:
                load("npz", given, "all")
            except ValueError as error:
                refused += 1
                assert tmp_path.name in str(error)
        assert refused > 20


def test_float_pictures_as_keras_stores_them(path, rng):
    stored = rng.random((2, 16, 16, 3), np.float32)
    np.savez(path, x=stored, y=[0, 1])
    with pytest.warns(UserWarning, match="axis order"):
        np.testing.assert_array_equal(load("npz", path, "all").images, stored.transpose(0, 3, 1, 2))
    older = SimpleNamespace(input_shape=(16, 16, 3), classes=None, preprocessing=None)
    assert load("npz", path, "all", like=older).sample_shape == (16, 16, 3)


@pytest.mark.parametrize(("dtype", "offset"), [(np.int64, 0), (np.float32, 0), (np.int16, -128)])
def test_pictures_reach_a_model_on_the_scale_of_its_arrays(dtype, offset, path, tmp_path):
    pixels = pictures(2, (3, 8, 8))
    np.savez(path, x=pixels.astype(dtype) + offset, y=[0, 1])
    data = load("npz", path, "all")
    model = SimpleNamespace(input_shape=(3, 8, 8), classes=None, preprocessing=data.preprocessing)
    stream = read_samples([str(save_picture(tmp_path / "in/a/1.png", pixels[0]))], model, 1)
    if offset:
        with pytest.raises(ValueError, match="trained on -128 to 127"):
            Program([], (3, 8, 8), preprocessing=data.preprocessing)(next(stream).inputs)
    else:
        for inputs in (next(stream).inputs, load("folder", tmp_path / "in", like=model).images):
            np.testing.assert_array_equal(inputs, data.images[:1], strict=True)


@pytest.mark.parametrize("name", ["data.npz", "data.npy"])
def test_arrays_without_labels_are_all_normal_for_a_detector(name, tmp_path, rng):
    x = rng.random((10, 4))
    np.savez(tmp_path / "data.npz", x=x)
    np.save(tmp_path / "data.npy", x)
    data = load("npz", tmp_path / name, "all", task="anomaly")
    assert (data.classes, data.images.tolist()) == (["normal"], x.tolist())


def test_signals_as_keras_keeps_them_get_their_channels_first(tmp_path, rng):
    x = rng.random((10, 128, 3))
    np.savez(tmp_path / "data.npz", x=x, y=np.arange(10) % 2)
    with pytest.warns(UserWarning, match="has its channels last"):
        data = load("npz", tmp_path / "data.npz", "all")
    np.testing.assert_array_equal(data.images, x.transpose(0, 2, 1))
