import tarfile

import numpy as np
import pytest

from nplayers import datasets
from nplayers.datasets import CIFAR10C


@pytest.fixture
def folder(tmp_path, rng, monkeypatch):
    monkeypatch.setenv("NPLAYERS_OFFLINE", "1")
    monkeypatch.setenv("NPLAYERS_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "CIFAR-10-C"
    folder.mkdir()
    np.save(folder / "labels.npy", np.tile(np.uint8([3, 8, 9, 0]), 5))
    np.save(folder / "fog.npy", rng.integers(256, size=(20, 32, 32, 3), dtype=np.uint8))
    return folder


def test_severity_3_is_the_third_fifth_read_as_channels_last(folder):
    data = CIFAR10C(folder).load("fog", 3)
    np.testing.assert_array_equal(data.images, np.moveaxis(np.load(folder / "fog.npy")[8:12], 3, 1))
    assert isinstance(data.images, np.memmap)
    assert (data.labels.tolist(), data.labels.dtype) == ([3, 8, 9, 0], np.int64)
    assert not data.generated


def test_takes_the_parent_or_the_archive(folder, tmp_path):
    with tarfile.open(tmp_path / "subset.tar", "w") as tar:
        tar.add(folder, folder.name)
    for root in tmp_path, tmp_path / "subset.tar":
        assert CIFAR10C(root).corruptions == ("fog",)


def test_reads_the_official_sample(test_data):
    official = CIFAR10C(test_data / "cifar-10-c-sample")
    clean = datasets.load("cifar10", test_data, "test").subset(slice(40))
    assert official.corruptions == ("brightness", "contrast", "pixelate", "saturate")
    data = official.load("contrast", 3)
    np.testing.assert_array_equal(data.labels, clean.labels)
    np.testing.assert_array_equal(data.images, datasets.corrupt(clean.images, "contrast", 3))


def test_says_what_is_missing(folder):
    with pytest.raises(FileNotFoundError, match="typo"):
        CIFAR10C(folder / "typo")
    with pytest.raises(ValueError, match=r"no snow\.npy: it holds fog"):
        CIFAR10C(folder).load("snow", 1)
    with pytest.raises(ValueError, match="severity"):
        CIFAR10C(folder).load("fog", 0)


def test_refuses_damaged_files(folder):
    (folder / "snow.npy").write_bytes((folder / "fog.npy").read_bytes()[:-1])
    np.save(folder / "frost.npy", np.array([print]), allow_pickle=True)
    np.save(folder / "fog.npy", np.zeros((20, 3, 32, 32), np.uint8))
    (folder / "spatter.npy").touch()
    for name in CIFAR10C(folder).corruptions:
        with pytest.raises(ValueError, match=rf"{name}\.npy"):
            CIFAR10C(folder).load(name, 1)
    np.save(folder / "labels.npy", np.arange(10))
    with pytest.raises(ValueError, match="five times"):
        CIFAR10C(folder)
