import math

import h5py
import numpy as np
import pytest

from nplayers.artifact import hdf5

ARRAYS = {
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 3), np.float32),
    "mask": np.array([True, False]),
    "half": np.array([1.5, np.inf, np.nan], np.float16),
    "broadcast": np.broadcast_to(np.uint8(3), (2, 2)),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.h5"


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_keeps_its_shape_type_and_values(path, name):
    hdf5.write(path, "artifact", {"nested": [{"array": ARRAYS[name]}]})
    array = hdf5.read(path, "artifact")["nested"][0]["array"]
    np.testing.assert_array_equal(array, ARRAYS[name], strict=True)
    assert array.flags.writeable


def test_arrays_are_stored_little_endian(path):
    hdf5.write(path, "artifact", {"array": np.arange(3, dtype=">f4")})
    np.testing.assert_array_equal(
        hdf5.read(path, "artifact")["array"], np.arange(3, dtype="<f4"), strict=True
    )


def test_plain_data_is_exact(path):
    tree = {"floats": [0.1, 5e-324, -math.inf], "state": 2**127 + 1, "name": "é猫", "none": None}
    hdf5.write(path, "checkpoint", {**tree, "pair": (np.int32(1), True), "nan": math.nan})
    found = hdf5.read(path, "checkpoint")
    assert math.isnan(found.pop("nan"))
    assert found == {**tree, "pair": [1, True]}


def test_more_than_ten_arrays_keep_their_order(path):
    hdf5.write(path, "artifact", {"layers": [np.array([i]) for i in range(120)]})
    assert np.concatenate(hdf5.read(path, "artifact")["layers"]).tolist() == list(range(120))


def test_the_same_tree_gives_the_same_bytes(path, tmp_path):
    hdf5.write(path, "artifact", ARRAYS)
    hdf5.write(tmp_path / "again.h5", "artifact", hdf5.read(path, "artifact"))
    assert path.read_bytes() == (tmp_path / "again.h5").read_bytes()


@pytest.mark.parametrize("value", [object(), np.array(["text"]), np.array([None]), np.array([1j])])
def test_what_would_need_a_pickle_is_refused(path, value):
    with pytest.raises(TypeError, match="cannot store"):
        hdf5.write(path, "artifact", {"value": value})
    assert not list(path.parent.iterdir())


def test_a_file_that_h5py_has_open_is_read(path):
    hdf5.write(path, "artifact", {"a": 1})
    with h5py.File(path):
        assert hdf5.read(path, "artifact") == {"a": 1}


def test_a_missing_file_is_not_called_damaged(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        hdf5.read(path, "artifact")


@pytest.mark.parametrize(
    ("name", "needed"), [("max_bytes", 160), ("max_arrays", 2), ("max_description_bytes", 99)]
)
def test_a_limit_says_how_to_raise_it(path, name, needed):
    hdf5.write(path, "artifact", {"a": [np.ones(10), np.ones(10)]})
    with pytest.raises(hdf5.ArtifactError, match=rf"Limits\({name}={needed}\)"):
        hdf5.read(path, "artifact", hdf5.Limits(**{name: needed - 1}))
    assert len(hdf5.read(path, "artifact", hdf5.Limits(**{name: needed}))["a"]) == 2


def test_a_tree_that_could_not_be_read_back_replaces_nothing(path):
    hdf5.write(path, "artifact", {"names": ["$array"]})
    with pytest.raises(ValueError, match="marks an array"):
        hdf5.write(path, "artifact", {"settings": {"$array": 0}})
    assert hdf5.read(path, "artifact") == {"names": ["$array"]}
