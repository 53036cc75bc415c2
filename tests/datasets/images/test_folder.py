import os
import shutil
import tracemalloc

import numpy as np
import pytest

from nplayers.datasets import MissingSplit, UnreadableImage, load, read_image
from nplayers.datasets.images import decoding
from tests.support.folders import fill, levels, model
from tests.support.layouts import (
    TEXT_FORMS,
    pictures,
    rewrite_text_files,
    save_picture,
    write_folder,
)


def test_clutter_is_ignored_and_no_label_shifts(tmp_path):
    fill(tmp_path, "cat/B.JPEG", "dog/deep/er/c.png", ".ipynb_checkpoints/a.png", "__MACOSX/a.png")
    fill(tmp_path / "cat", ".ipynb_checkpoints/a.png", "._a.jpg", "Thumbs.db", ".DS_Store")
    (tmp_path / ".DS_Store").touch()
    (tmp_path / "an empty folder").mkdir()
    (tmp_path / "dog/deep/loop").symlink_to(tmp_path / "dog")
    data = load("folder", tmp_path, "all")
    assert (data.classes, data.labels.tolist(), levels(data)) == (["cat", "dog"], [0, 1], [0, 1])


@pytest.mark.parametrize("names", [("train", "val", "test"), ("Training", "valid", "Testing")])
def test_a_class_absent_from_a_split_keeps_the_numbering(names, tmp_path):
    train, val, test = names
    fill(
        tmp_path, *(f"{train}/{name}/1.png" for name in "abc"), f"{val}/b/1.png", f"{test}/c/1.png"
    )
    for split, labels in [("train", [0, 1, 2]), ("val", [1]), ("test", [2])]:
        data = load("folder", tmp_path, split)
        assert (data.classes, data.labels.tolist()) == (["a", "b", "c"], labels)
    assert levels(load("folder", tmp_path, "all")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("above", ["", "train/"])
def test_without_splits_a_fifth_of_each_class_is_held_out_reproducibly(above, tmp_path):
    fill(tmp_path / "here", *(f"{above}{'ab'[i >= 20]}/{i}.png" for i in range(30)))
    train, test = (load("folder", tmp_path / "here", split) for split in ("train", "test"))
    assert np.bincount(test.labels).tolist() == [4, 2]
    assert sorted(levels(train) + levels(test)) == list(range(30))
    shutil.copytree(tmp_path / "here", tmp_path / "thère too")
    assert levels(load("folder", tmp_path / "thère too", "test")) == levels(test)
    assert len(load("folder", tmp_path / "here", test_size=0)) == 30
    with pytest.raises(MissingSplit):
        load("folder", tmp_path / "here", "val")


def test_train_may_be_a_class(tmp_path):
    fill(tmp_path, "bus/1.png", "train/1.png")
    assert load("folder", tmp_path).classes == ["bus", "train"]


def test_unlabelled_test_pictures_are_left_out_with_a_warning(tmp_path):
    fill(tmp_path, "train/a/1.png", "train/a/2.png", "test/1.png")
    with pytest.warns(UserWarning, match=r"outside class folders.*1\.png"):
        assert levels(load("folder", tmp_path, "test")) in ([0], [1])


@pytest.mark.parametrize("names", [[], ["1.png"], ["train/cat.1.png", "test/1.png"]])
def test_pictures_without_classes_are_refused(names, tmp_path):
    fill(tmp_path, *names)
    with pytest.raises(ValueError, match="no class folders"):
        load("folder", tmp_path)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_of_a_folder(kind, tmp_path):
    fill(tmp_path / "in", "pets/cat/1.png", "pets/dog/1.png", "__MACOSX/pets/cat/._1.png")
    data = load("folder", shutil.make_archive(tmp_path / "pets", kind, tmp_path / "in"))
    assert (data.classes, levels(data)) == (["cat", "dog"], [0, 1])


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_classes_txt_sets_the_order_however_saved(form, tmp_path):
    fill(tmp_path, "big cat/1.png", "dog/1.png")
    (tmp_path / "classes.txt").write_text("dog\nbig cat\n")
    rewrite_text_files(tmp_path, form)
    data = load("folder", tmp_path)
    assert (data.classes, data.labels.tolist()) == (["dog", "big cat"], [1, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a\n", "lacks 'b'"), (b"a\nb\na", "'a' more than once"), ("a\nb".encode("utf-16"), "UTF-8")],
)
def test_a_wrong_classes_txt_is_refused(content, message, tmp_path):
    fill(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load("folder", tmp_path)


def test_mixed_sizes_are_prepared_as_single_files_are(tmp_path):
    shapes = [(3, 200, 300), (1, 20, 9), (3, 32, 32)]
    paths = [save_picture(tmp_path / f"{i}/a.png", pictures(1, s)[0]) for i, s in enumerate(shapes)]
    for options, shape in [
        ({}, (3, 32, 32)),
        ({"image_size": (6, 9), "channels": 1, "resize": "pad"}, (1, 6, 9)),
    ]:
        data = load("folder", tmp_path, **options)
        assert data.sample_shape == shape
        np.testing.assert_array_equal(
            data.images, [read_image(p, data.preprocessing) for p in paths]
        )


@pytest.mark.parametrize(
    "options", [{"image_size": 0}, {"image_size": "big"}, {"channels": 2}, {"resize": "zoom"}]
)
def test_bad_options_are_named(options, tmp_path):
    fill(tmp_path, "a/1.png")
    with pytest.raises(ValueError, match=str(*options.values())):
        load("folder", tmp_path, **options)


def test_an_unreadable_image_is_named_or_counted(tmp_path):
    fill(tmp_path, "a/1.png", "a/2.png", "b/3.png")
    (tmp_path / "a/2.png").write_text("not a picture")
    with pytest.raises(UnreadableImage, match=r"2\.png"):
        load("folder", tmp_path, "all")
    for _ in ("decoded", "cached"):
        with pytest.warns(UserWarning, match="skipped 1 of 3"):
            data = load("folder", tmp_path, "all", skip_unreadable=True)
        assert (levels(data), data.labels.tolist()) == ([0, 2], [0, 1])
        assert data.skipped == [str(tmp_path / "a/2.png")]
    with pytest.raises(UnreadableImage):
        load("folder", tmp_path, "all")


def test_the_cache_is_mapped_reused_and_notices_every_change(tmp_path, cache, monkeypatch):
    def current():
        data = load("folder", tmp_path, "all")
        assert isinstance(data.images, np.memmap)
        return list(zip(levels(data), data.labels.tolist(), strict=True))

    fill(tmp_path, "a/0.png", "a/1.png", "b/2.png")
    assert current() == [(0, 0), (1, 0), (2, 1)]
    with monkeypatch.context() as patch:
        patch.delattr(decoding, "read_image")
        assert current() == [(0, 0), (1, 0), (2, 1)]
    (tmp_path / "a/1.png").rename(tmp_path / "b/1.png")
    assert current() == [(0, 0), (1, 1), (2, 1)]
    save_picture(tmp_path / "a/0.png", np.full((3, 8, 8), 9, np.uint8))
    assert current() == [(9, 0), (1, 1), (2, 1)]
    (tmp_path / "b/2.png").unlink()
    fill(tmp_path, "c/3.png")
    assert current() == [(9, 0), (1, 1), (0, 2)]
    assert len(list(cache.rglob("images"))) == 1


def test_allocated_memory_does_not_follow_the_number_of_images(tmp_path):
    original = save_picture(tmp_path / "one.bmp", pictures(1)[0])
    peaks = {}
    for count in (10, 600, 2400):  # the first pays for the imports
        for index in range(count):
            (folder := tmp_path / str(count) / str(index % 10)).mkdir(parents=True, exist_ok=True)
            os.link(original, folder / f"{index}.bmp")
        tracemalloc.start()
        assert len(load("folder", tmp_path / str(count), "all")) == count
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (peaks[2400] - peaks[600]) / 1800 < 100  # of an image's 3072 bytes


def test_like_follows_a_model(tmp_path):
    fill(tmp_path, "cat/1.png", "dog/1.png")
    data = load("folder", tmp_path, like=model(["dog", "ant", "cat"]))
    assert (data.classes, data.labels.tolist()) == (["dog", "ant", "cat"], [2, 0])
    assert data.preprocessing == {"shape": [1, 4, 6], "resize": "pad"}


def test_like_takes_numbered_folders_as_class_numbers(tmp_path):
    fill(tmp_path, "10/1.png", "2/1.png")
    with pytest.warns(UserWarning, match="matched by number|sorted as text") as warned:
        data = load("folder", tmp_path, like=model(list("abcdefghijk")))
    said = "".join(str(each.message) for each in warned)
    assert "matched by number" in said and "sorted as text" in said
    assert [data.classes[label] for label in data.labels] == ["k", "c"]


def test_like_does_not_guess_the_numbers_of_named_folders(tmp_path):
    fill(tmp_path, "cat/1.png", "dog/1.png")
    with pytest.raises(ValueError, match="not clear which is 'cat'"):
        load("folder", tmp_path, like=model(["0", "1"]))


def test_like_names_a_class_that_the_model_lacks(tmp_path):
    fill(tmp_path, "cat/1.png", "yak/1.png")
    with pytest.raises(ValueError, match="class 'yak'"):
        load("folder", tmp_path, like=model(["cat", "dog"]))


def test_cifar10_as_png_folders_has_the_same_pixels_and_labels(test_data, tmp_path):
    """A sample; scripts/check_png_folders.py does all 60,000."""
    official = load("cifar10", test_data, "test").subset(slice(300))
    write_folder(tmp_path / "test", official.images, official.labels, official.classes)
    data, order = load("folder", tmp_path, "test"), np.argsort(official.labels, kind="stable")
    assert data.classes == official.classes
    np.testing.assert_array_equal(data.images, official.images[order])
    np.testing.assert_array_equal(data.labels, official.labels[order])
