import dataclasses
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from nplayers.datasets import MissingSplit, load
from nplayers.datasets.published import cifar
from tests.support.layouts import TEXT_FORMS, rewrite_text_files, write_cifar10, write_cifar100

FORMS = ["python", "binary"]


def pack(folder, to):
    name = "cifar-10-python" if folder.name.endswith("py") else "cifar-10-binary"
    return Path(shutil.make_archive(to / name, "gztar", folder.parent, folder.name))


def assert_holds(data, images, labels):
    np.testing.assert_array_equal(data.images, images, strict=True)
    np.testing.assert_array_equal(data.labels, labels)


@pytest.mark.parametrize("form", FORMS)
def test_cifar10_from_its_folder_its_archive_or_the_parent_of_either(form, tmp_path):
    folder, splits = write_cifar10(tmp_path / "unpacked", form)
    archive = pack(folder, tmp_path / "packed")
    for root in (folder, folder.parent, archive, str(archive.parent)):
        for split, expected in splits.items():
            assert_holds(load("cifar10", root, split), *expected)
    assert os.listdir(archive.parent) == [archive.name]  # noqa: PTH208


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("split", ["train", "test"])
def test_cifar100_fine_and_coarse(form, split, tmp_path):
    images, fine, coarse = write_cifar100(tmp_path, form)[1][split]
    for options, labels, last in [
        ({}, fine, "fine_99"),
        ({"labels": "coarse"}, coarse, "coarse_19"),
    ]:
        data = load("cifar100", tmp_path, split, **options)
        assert_holds(data, images, labels)
        assert data.classes[-1] == last


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_class_names_read_the_same_however_saved(form, tmp_path):
    rewrite_text_files(write_cifar100(tmp_path, "binary")[0], form)
    assert load("cifar100", tmp_path).classes == [f"fine_{i}" for i in range(100)]


def test_a_class_name_too_many_is_refused_since_it_would_shift_the_others(tmp_path):
    names = write_cifar100(tmp_path, "binary")[0] / "fine_label_names.txt"
    names.write_text("Class names\n" + names.read_text())
    with pytest.raises(ValueError, match="101 fine class names, not 100"):
        load("cifar100", tmp_path)


def test_a_pickle_that_names_another_global_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, _ = write_cifar10(tmp_path, "python")
    (folder / "test_batch").write_bytes(pickle.dumps({"data": Trap()}))
    with pytest.raises(ValueError, match=r"test_batch is refused.*mkdir"):
        load("cifar10", folder, "test")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_batch_is_named(form, tmp_path):
    (path,) = write_cifar10(tmp_path, form)[0].glob("data_batch_3*")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="data_batch_3"):
        load("cifar10", tmp_path)


def test_it_is_downloaded_into_the_cache_past_an_error_page(server, tmp_path, cache, monkeypatch):
    folder, splits = write_cifar10(tmp_path / ".published", "binary")
    archive = pack(folder, tmp_path / ".published")
    remote = server.publish(archive.name, archive.read_bytes())
    monkeypatch.setattr(cifar, "CIFAR10", dataclasses.replace(cifar.CIFAR10, archives=(remote,)))
    (tmp_path / archive.name).write_text("<html>Bad gateway</html>")
    with pytest.warns(match="is not in"), pytest.warns(match="fails the checksum"):
        assert_holds(load("cifar10", tmp_path), *splits["train"])
    assert_holds(load("cifar10", split="test"), *splits["test"])
    assert len(server.requests) == 1
    assert (cache / "cifar10" / archive.name).exists()
    assert (tmp_path / archive.name).read_text() == "<html>Bad gateway</html>"


def test_missing_data_says_which_file_to_put_where(tmp_path, cache):
    with pytest.raises(OSError) as error:
        load("cifar10", tmp_path)
    for part in (f"not in {tmp_path}", "cifar-10-binary.tar.gz", f"put it in {cache / 'cifar10'}"):
        assert part in str(error.value)


def test_the_cache_does_not_stand_in_for_a_folder_silently(tmp_path, cache):
    with pytest.raises(OSError, match="--dataset folder"):
        load("cifar10", tmp_path)
    _, splits = write_cifar10(cache / "cifar10", "binary")
    with pytest.warns(UserWarning, match="is not in .* using .*--dataset folder"):
        assert_holds(load("cifar10", tmp_path), *splits["train"])


def test_the_wrong_archive_or_split_is_named(tmp_path):
    archive = pack(write_cifar10(tmp_path, "binary")[0], tmp_path)
    with pytest.raises(ValueError, match="does not hold cifar100"):
        load("cifar100", archive)
    with pytest.raises(MissingSplit, match="not val"):
        load("cifar10", archive, "val")


def test_the_real_cifar10(test_data):
    train, test = (load("cifar10", test_data, split) for split in ("train", "test"))
    assert (train.images.shape, len(test)) == ((50_000, 3, 32, 32), 10_000)
    assert np.bincount(train.labels).tolist() == [5000] * 10
    assert [test.classes[label] for label in test.labels[:4]] == ["cat", "ship", "ship", "airplane"]
    np.testing.assert_allclose(train.images.mean((0, 2, 3)), [125.3, 123.0, 113.9], atol=0.06)
