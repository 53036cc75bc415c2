import shutil

import numpy as np
import pytest

from nplayers.datasets import load
from tests.support.layouts import TEXT_FORMS, rewrite_text_files, save_picture, write_tiny_imagenet


@pytest.fixture
def folder(tmp_path):
    return write_tiny_imagenet(tmp_path)


def assert_reads(root):
    for split, count in [("train", 2), ("val", 1), ("test", 1)]:
        data = load("tiny-imagenet", root, split)
        assert data.classes == ["tree frog", "crane (n02)", "crane (n03)"]
        assert data.images.shape == (3 * count, 3, 64, 64)
        assert np.bincount(data.labels).tolist() == [count] * 3
        np.testing.assert_allclose(data.images.mean((1, 2, 3)), 80 * data.labels, atol=1)


def test_the_flat_val_is_labelled_by_its_annotations(folder):
    assert_reads(folder)
    assert_reads(folder.parent)


def test_the_zip(folder, tmp_path):
    assert_reads(shutil.make_archive(tmp_path / "zip" / folder.name, "zip", tmp_path, folder.name))


@pytest.mark.parametrize("layout", ["{}", "{}/images", "images/{}"])
def test_val_rearranged_by_class(folder, layout):
    (folder / "val/val_annotations.txt").unlink()
    for index, wnid in enumerate(["n03", "n02", "n01"]):
        (target := folder / "val" / layout.format(wnid)).mkdir(parents=True)
        shutil.move(folder / f"val/images/val_{index}.JPEG", target)
    assert_reads(folder)


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_files_read_the_same_however_saved(folder, form):
    rewrite_text_files(folder, form)
    assert_reads(folder)


@pytest.mark.parametrize("line", ['"{}"\t"{}"\t"0"', "{} {} 0 0 9 9"])
def test_annotations_in_quotes_or_between_spaces(folder, line):
    lines = [line.format(f"val_{index}.JPEG", f"n0{3 - index}") for index in range(3)]
    (folder / "val/val_annotations.txt").write_text("\n".join(lines))
    assert_reads(folder)


def test_a_class_without_a_name_keeps_its_id(folder):
    (folder / "words.txt").write_text("n01\tfrog\nn03\tcat\n")
    with pytest.warns(UserWarning, match="no name for n02"):
        assert load("tiny-imagenet", folder).classes == ["frog", "n02", "cat"]


def test_a_picture_without_a_class_is_named(folder):
    save_picture(folder / "val/images/val_9.JPEG")
    with pytest.raises(ValueError, match=r"val_9\.JPEG has no class"):
        load("tiny-imagenet", folder, "val")


def test_a_heading_among_the_ids_is_not_a_class(folder):
    (folder / "wnids.txt").write_text("ids\nn01\nn02\nn03\n")
    with pytest.raises(ValueError, match="'ids' is not a class id"):
        load("tiny-imagenet", folder)


def test_the_folder_reader_does_not_make_a_class_called_images(folder):
    with pytest.raises(ValueError, match="load it as tiny-imagenet"):
        load("folder", folder, "val")


def test_the_real_sample(test_data):
    train, val = (load("tiny-imagenet", test_data, split) for split in ("train", "val"))
    assert (train.images.shape, train.classes[0]) == ((200, 3, 64, 64), "bullfrog")
    assert np.bincount(val.labels).tolist() == [5] * 10
    assert val.classes[val.labels[0]] == "reel"
