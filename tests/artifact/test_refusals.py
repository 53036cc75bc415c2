"""Damaged and foreign files, through the functions with which users open them."""

import json
import pickle

import h5py
import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact import hdf5
from tests.support import tampering

LOADERS = {"artifact": nl.load, "checkpoint": nl.load_checkpoint}


@pytest.fixture(params=LOADERS)
def kind(request):
    return request.param


@pytest.fixture
def path(kind, tmp_path):
    return tampering.copy_sample(kind, tmp_path / "file.h5")


@pytest.fixture
def refused(kind, path):
    def check(reason):
        with pytest.raises(nl.ArtifactError, match=reason) as caught:
            LOADERS[kind](path)
        assert str(path) in str(caught.value)

    return check


def test_one_flipped_bit_in_a_weight(path, refused):
    with h5py.File(path) as file:
        offset = file["arrays/0"].id.get_offset()
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    refused("damaged: its checksum does not match")


@pytest.mark.parametrize("length", [8, 47, 2000, -1])
def test_a_truncated_file(path, refused, length):
    path.write_bytes(path.read_bytes()[:length])
    refused("damaged")


def like(array):
    return {"name": "0", "shape": array.shape, "dtype": array.dtype}


def never_written(arrays, array, other):
    arrays.create_dataset(**like(array))


def missing(arrays, array, other):
    pass


def soft_link(arrays, array, other):
    arrays["0"] = h5py.SoftLink("/arrays/1")


def external_link(arrays, array, other):
    arrays["0"] = h5py.ExternalLink(other, "/arrays/0")


def external_storage(arrays, array, other):
    other.write_bytes(array.tobytes())
    arrays.create_dataset(**like(array), external=[(other, 0, array.nbytes)])


def virtual(arrays, array, other):
    layout = h5py.VirtualLayout(array.shape, array.dtype)
    layout[...] = h5py.VirtualSource(other, "arrays/0", array.shape)
    arrays.create_virtual_dataset("0", layout)


def unknown_filter(arrays, array, other):
    arrays.create_dataset(**like(array), compression=40_000, allow_unknown_filter=True)[...] = array


def compressed(arrays, array, other):
    arrays.create_dataset("0", data=array, compression="gzip")


def text(arrays, array, other):
    arrays["0"] = ["some", "text"]


def no_shape(arrays, array, other):
    arrays["0"] = h5py.Empty("f")


def group(arrays, array, other):
    arrays.create_group("0")


def other_shape(arrays, array, other):
    arrays["0"] = array[None]


def other_type(arrays, array, other):
    arrays["0"] = array.view(f"i{array.itemsize}")


def stray_member(arrays, array, other):
    arrays["0"] = array
    arrays.file["stray"] = h5py.ExternalLink(other, "/")


@pytest.mark.parametrize(
    ("replace", "reason"),
    [
        (never_written, "damaged.* holds 0"),
        (missing, "is missing"),
        (soft_link, "soft or external link"),
        (external_link, "soft or external link"),
        (external_storage, "external storage"),
        (virtual, "virtual"),
        (unknown_filter, "filtered"),
        (compressed, "filtered"),
        (text, "not an array of numbers"),
        (no_shape, "not an array of numbers"),
        (group, "wrong kind of HDF5 object"),
        (other_shape, "its description says"),
        (other_type, "its description says"),
        (stray_member, "members other than"),
    ],
)
def test_an_array_that_is_not_plainly_stored(kind, path, refused, replace, reason):
    other = tampering.copy_sample(kind, path.with_name("other.h5"))
    with h5py.File(path, "r+") as file:
        array = file["arrays/0"][()]
        del file["arrays/0"]
        replace(file["arrays"], array, other)
    refused(reason)


@pytest.mark.parametrize(("index", "reason"), [(-1, "missing"), (10**6, "missing"), (1, "array 1")])
def test_a_reference_to_the_wrong_array(path, refused, index, reason):
    text = json.dumps(tampering.description(path))
    tampering.rewrite_description(path, text.replace('"$array": 0,', f'"$array": {index},'))
    refused(reason)


@pytest.mark.parametrize("text", ["", "{", "[]", "{}", "[" * 100_000], ids=lambda text: text[:3])
def test_a_description_that_describes_nothing(path, refused, text):
    tampering.rewrite_description(path, text)
    refused("damaged")


def test_a_tree_with_other_content(kind, path, refused):
    hdf5.write(path, kind, {"weights": np.ones(3)})
    refused("stages" if kind == "artifact" else "input_shape")


def test_a_newer_format(path, refused):
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = hdf5.FORMAT_VERSION + 1
    refused("newer than .* upgrade nplayers")


def test_the_other_kind_of_file(kind, path, refused):
    (other,) = set(LOADERS) - {kind}
    tampering.copy_sample(other, path)
    refused(f"is an? {other} .*, not an? {kind}")


@pytest.mark.parametrize(
    ("attributes", "member", "reason"),
    [
        ({"keras_version": "2.15.0"}, "model_weights", "a Keras file"),
        ({}, "vars", "a Keras file"),
        ({"format": "tables"}, "table", "another program's HDF5 file"),
    ],
)
def test_another_programs_hdf5(path, refused, attributes, member, reason):
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        file.create_group(member)
    refused(reason)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        ("épocas: 10\n".encode(), "a text file"),
        (pickle.dumps({}), "a Python pickle"),
        (b"PK\x03\x04\x00", "a zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (bytes(100), "not an HDF5 file"),
    ],
)
def test_a_file_that_is_not_hdf5(path, refused, content, reason):
    path.write_bytes(content)
    refused(reason)


def test_limits_reach_the_reader(kind, path):
    with pytest.raises(nl.ArtifactError, match="max_bytes"):
        LOADERS[kind](path, limits=hdf5.Limits(max_bytes=100))


def test_a_read_only_folder_with_spaces_and_accents_loads(kind, tmp_path):
    folder = tmp_path / "modèles à moi"
    folder.mkdir()
    path = tampering.copy_sample(kind, folder / "réseau 猫.h5")
    path.chmod(0o444)
    folder.chmod(0o555)
    expected = np.load(tampering.FIXTURES / "expected.npz")
    try:
        model = LOADERS[kind](path)
    finally:
        folder.chmod(0o755)
    output = model(expected["inputs"])
    output = output if kind == "artifact" else output.numpy()
    np.testing.assert_allclose(output, expected[kind], rtol=1e-4, atol=1e-5)
    assert list(folder.iterdir()) == [path]
