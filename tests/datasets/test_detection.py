"""The content of a path picks its reader, and no other data stands in for it."""

import shutil

import numpy as np
import pytest

from nplayers import datasets
from tests.support import layouts
from tests.support.layouts import save_picture, write_cifar10


def write(folder, names):
    for name in names.split():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            save_picture(path)
        elif path.stem == "labels":
            path.write_text("file,label\n1.png,a\n2.png,b\n")
        else:
            path.write_text("x,label\n0.5,a\n1.5,b\n")
    return folder


@pytest.mark.parametrize("packed", [None, "zip", "xztar"])
@pytest.mark.parametrize(
    ("names", "reader"),
    [
        ("cat/1.png dog/1.png", "folder"),
        ("cat/1.png dog/1.png notes.csv", "folder"),
        ("images/cat/1.png images/dog/1.png meta/train.txt", "folder"),
        ("1.png 2.png labels.csv", "folder"),
        ("1.png README.txt", "folder"),
        ("train.csv test.csv", "table"),
        ("rows.csv plot.png figures/1.png figures/2.png", "table"),
        ("x.npy y.npy README.txt plot.png", "npz"),
    ],
)
def test_own_data(names, reader, packed, tmp_path):
    path = write(tmp_path / "data", names)
    path = shutil.make_archive(path, packed, path) if packed else path
    for usual in (None, "cifar10", "cifar100", "table", "folder"):
        assert datasets.detect(path, usual) == reader


@pytest.mark.parametrize(("name", "reader"), [("a.NPZ", "npz"), ("a.ts", "table")])
def test_a_file(name, reader, tmp_path):
    assert datasets.detect(write(tmp_path, name) / name) == reader


def test_published_sets(tmp_path):
    folder, _ = write_cifar10(tmp_path, "python")
    archive = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path, folder.name)
    assert {datasets.detect(path, "mnist") for path in (tmp_path, folder, archive)} == {"cifar10"}
    assert datasets.detect(layouts.write_tiny_imagenet(tmp_path)) == "tiny-imagenet"
    (tmp_path / "fashion").mkdir()
    for name, content in layouts.idx_files(np.zeros((2, 4, 4), np.uint8), [0, 1]).items():
        (tmp_path / "fashion" / name).write_bytes(content)
    assert datasets.detect(tmp_path / "fashion") == "fashion-mnist"
    assert datasets.detect(tmp_path, "tiny-imagenet") == "tiny-imagenet"
    with pytest.raises(ValueError, match="choose one with --dataset"):
        datasets.detect(tmp_path)


def test_a_folder_that_is_empty_or_new(tmp_path):
    (tmp_path / ".gitkeep").touch()
    assert datasets.detect(tmp_path, "mnist") == datasets.detect(tmp_path / "x", "mnist") == "mnist"
    with pytest.raises(FileNotFoundError):
        datasets.detect(tmp_path / "x")
    with pytest.raises(ValueError, match="no images, tables or arrays"):
        datasets.detect(tmp_path)


def test_the_labels_of_sound_files_are_no_table_of_inputs(tmp_path):
    assert datasets.detect(write(tmp_path, "labels.csv clips/1.wav")) == "audio"


@pytest.mark.parametrize("names", ["cat/1.png dog/1.png", "rows.csv"])
def test_the_cache_never_stands_in_for_other_files(names, tmp_path, cache):
    write_cifar10(cache / "cifar10", "binary")
    with pytest.raises(ValueError, match=r"other files than cifar10.*--dataset folder"):
        datasets.load("cifar10", write(tmp_path, names))
