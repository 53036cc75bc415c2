import dataclasses
import gzip
from pathlib import Path

import numpy as np
import pytest

from nplayers.datasets import load
from nplayers.datasets.published import mnist
from tests.support.layouts import idx_files, pictures

IMAGES, LABELS = pictures(5, (28, 28)), [9, 0, 3, 3, 1]
FILES = idx_files(IMAGES, LABELS)


def write(folder, rename=str, transform=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (folder / rename(name)).write_bytes(transform(content))


@pytest.mark.parametrize(
    ("name", "folder", "last"),
    [
        ("mnist", ".", "9"),
        ("mnist", "MNIST/raw", "9"),
        ("fashion-mnist", "fashion-mnist", "Ankle boot"),
        ("fashion-mnist", "FashionMNIST/raw", "Ankle boot"),
    ],
)
def test_usual_folders(name, folder, last, tmp_path):
    write(tmp_path / folder)
    data = load(name, tmp_path)
    np.testing.assert_array_equal(data.images, IMAGES[:, None], strict=True)
    assert (data.labels.tolist(), data.classes[9]) == (LABELS, last)


@pytest.mark.parametrize("joint", ["-idx", ".idx"])
def test_unpacked_files(joint, tmp_path):
    write(tmp_path, lambda name: name[:-3].replace("-idx", joint), gzip.decompress)
    np.testing.assert_array_equal(load("mnist", tmp_path, "test").images[:, 0], IMAGES)


@pytest.mark.parametrize(
    "content",
    [
        b"<html>Forbidden</html>",
        FILES["t10k-images-idx3-ubyte.gz"][:2000],
        gzip.compress(gzip.decompress(FILES["t10k-images-idx3-ubyte.gz"])[:-1]),
        gzip.compress(b"\0\0\x08\x03" + b"\x7f" * 12),
        gzip.compress(bytes(16)),
    ],
    ids=["page", "cut", "short", "huge", "not idx"],
)
def test_a_damaged_file_is_named(content, tmp_path):
    write(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(ValueError, match="t10k-images"):
        load("mnist", tmp_path, "test")


def test_a_download_of_four_files_carries_on_where_it_stopped(server, monkeypatch):
    remotes = tuple(server.publish(name, content) for name, content in FILES.items())
    monkeypatch.setattr(mnist, "MNIST", dataclasses.replace(mnist.MNIST, files=remotes))
    server.faults = [None, None, (503, "3600")]
    with pytest.raises(OSError, match="HTTP 503"):
        load("mnist")
    assert load("mnist", split="test").labels.tolist() == LABELS
    assert len(server.requests) == 5


def test_digits_can_be_made_to_fit_a_colour_model(tmp_path):
    write(tmp_path)
    np.testing.assert_array_equal(
        load("mnist", tmp_path, channels=3).images, np.stack([IMAGES] * 3, 1)
    )
    data = load("mnist", tmp_path, image_size=(32, 30))
    assert (data.sample_shape, data.preprocessing["shape"]) == ((1, 32, 30), [1, 32, 30])


def test_the_real_mnist(test_data):
    train, test = (load("mnist", test_data, split) for split in ("train", "test"))
    assert (train.images.shape, len(test)) == ((60_000, 1, 28, 28), 10_000)
    assert (train.labels[:4].tolist(), test.labels[:4].tolist()) == ([5, 0, 4, 1], [7, 2, 1, 0])
    assert train.images.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
    with pytest.raises(ValueError, match="holds mnist, not fashion-mnist"):
        load("fashion-mnist", test_data / "mnist")


def test_the_real_fashion_mnist_as_debian_installs_it():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("needs Debian's package dataset-fashion-mnist")
    test = load("fashion-mnist", folder, "test")
    assert test.images.shape == (10_000, 1, 28, 28)
    assert np.bincount(test.labels).tolist() == [1000] * 10
    assert [test.classes[label] for label in test.labels[:2]] == ["Ankle boot", "Pullover"]
    with pytest.raises(ValueError, match="holds fashion-mnist, not mnist"):
        load("mnist", folder, "test")
