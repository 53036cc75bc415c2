"""Folders of pictures as people keep them."""

import os
import shutil
import zipfile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from nplayers.datasets import check_classes, check_splits, describe, detect, load
from nplayers.datasets.folders.labels import _parts
from tests.support.folders import fill, levels, model

pytestmark = pytest.mark.filterwarnings("error")


def read(folder, split="all", **options):
    """Each picture's class by its grey level."""
    data = load("folder", folder, split, **options)
    return dict(zip(levels(data), (data.classes[label] for label in data.labels), strict=True))


@pytest.mark.parametrize("where", ["", "images/", "data/images/"])
@pytest.mark.parametrize("form", ["{}.png", "{}", "images/{}.png", "C:\\me\\images\\{}.PNG"])
@pytest.mark.parametrize("header", ["filename,label\n", "Pets\n\nphoto,animal\n", ""])
def test_pictures_beside_a_table(where, form, header, tmp_path):
    fill(tmp_path, *(f"{where}{name}.png" for name in "abc"))
    rows = zip("cab", ["cat", "cat", "dog"], strict=True)
    text = "".join(f"{form.format(name)},{label}\n" for name, label in rows)
    (tmp_path / "labels.csv").write_text(header + text)
    assert read(tmp_path) == {0: "cat", 1: "dog", 2: "cat"}


def test_numbers_as_names_and_as_labels(tmp_path):
    fill(tmp_path, "images/000.png", "images/001.png", "images/002.png")
    (tmp_path / "pets.tsv").write_text("label\tid\n1\t0\n0\t1\n1\t2\n")
    assert read(tmp_path) == {0: "1", 1: "0", 2: "1"}
    assert load("folder", tmp_path, "all", task="regression").labels.tolist() == [[1], [0], [1]]


def test_one_hot_tables_inside_each_split(tmp_path):
    fill(tmp_path, "train/a.jpg", "train/b.jpg", "valid/a.jpg", "test/a.jpg")
    (tmp_path / "train/_classes.csv").write_text("filename, cat, dog\na.jpg, 1, 0\nb.jpg, 0, 1\n")
    (tmp_path / "valid/_classes.csv").write_text("filename, dog, cat\na.jpg, 1, 0\n")
    (tmp_path / "test/_classes.csv").write_text("filename, cat, dog\na.jpg, 1, 0\n")
    found = [read(tmp_path, split) for split in ("train", "val", "test")]
    assert found == [{0: "cat", 1: "dog"}, {2: "dog"}, {3: "cat"}]
    (tmp_path / "test/_classes.csv").write_text("filename, cat, dog\na.jpg, 1, 1\n")
    with pytest.raises(ValueError, match=r"row 2.*--task multilabel"):
        read(tmp_path)
    data = load("folder", tmp_path, "val", task="multilabel", like=model(["dog", "ant", "cat"]))
    assert data.labels.tolist() == [[1, 0, 0]]


@pytest.mark.parametrize(
    "tables",
    [
        {"train.csv": "id,label\n1,a\n2,b\n", "test_labels.csv": "id,label\n1,b\n"},
        {"labels.csv": "file,label\ntrain_set/1.png,a\ntrain_set/2.png,b\ntest_set/1.png,b\n"},
        {"train.txt": "1.png a\n2.png b\n", "test.txt": "1.png b\n"},
    ],
)
def test_tables_beside_the_splits(tables, tmp_path):
    fill(tmp_path, "train_set/1.png", "train_set/2.png", "test_set/1.png")
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    assert [read(tmp_path, "train"), read(tmp_path, "test")] == [{0: "a", 1: "b"}, {2: "b"}]


def test_a_column_of_splits_and_a_named_target(tmp_path):
    fill(tmp_path, "1.png", "2.png", "3.png")
    (tmp_path / "x.csv").write_text("file,split,age,pet\n1,train,3,a\n2,test,4,a\n3,train,5,b\n")
    with pytest.raises(ValueError, match="--target"):
        read(tmp_path)
    assert read(tmp_path, "train", target="pet") == {0: "a", 2: "b"}


def test_a_contests_unlabelled_test_pictures_and_missing_files_are_counted(tmp_path):
    fill(tmp_path, *(f"train/{i}.png" for i in range(11)), "test/1.png", "test/2.png")
    rows = [f"{i},{'ab'[i % 2]}\n" for i in (99, *range(10))]
    (tmp_path / "trainLabels.csv").write_text("id,label\n" + "".join(rows))
    (tmp_path / "sampleSubmission.csv").write_text("id,label\n1,a\n2,a\n")
    with pytest.warns(UserWarning) as caught:
        train, test = read(tmp_path, "train"), read(tmp_path, "test")
    assert train | test == {i: "ab"[i % 2] for i in range(10)}
    assert (len(train), sorted(test.values())) == (8, ["a", "b"])
    assert "1 of 11 rows name no image, such as '99'" in str(caught[0].message)
    assert "3 images have no row" in str(caught[1].message)


def test_doubtful_rows_are_refused(tmp_path):
    fill(tmp_path, "x/1.png", "y/1.png")
    (tmp_path / "labels.csv").write_text("file,label\n1.png,a\n")
    with pytest.raises(ValueError, match=r"row 2: '1\.png' may be"):
        read(tmp_path)
    (tmp_path / "labels.csv").write_text("file,label\nx/1,a\ny/1,a\nx/1,b\n")
    with pytest.raises(ValueError, match="several rows with different labels"):
        read(tmp_path)
    assert load("folder", tmp_path, "all", task="multilabel").labels.tolist() == [[1, 1], [1, 0]]


def test_class_folders_keep_their_classes_beside_other_tables(tmp_path):
    fill(tmp_path, "cat/1.png", "dog/2.png")
    (tmp_path / "notes.csv").write_bytes(b"\xff\xfe\x00")
    (tmp_path / "list.csv").write_text("file,kind\n1.png,cat\n2.png,dog\n")
    assert read(tmp_path) == {0: "cat", 1: "dog"}
    (tmp_path / "list.csv").write_text("file,kind\n1.png,old\n2.png,young\n")
    with pytest.raises(ValueError, match=r"--target.*--labels folders"):
        read(tmp_path)
    assert read(tmp_path, labels="folders") == {0: "cat", 1: "dog"}
    (tmp_path / "notes.csv").unlink()
    assert read(tmp_path, target="kind") == {0: "old", 1: "young"}


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/train", "test/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("pets/training_set", "pets/test_set"),
        ("TrainData", "TestData"),
        ("trainset", "testset"),
        ("train2017/images", "test2017/images"),
        ("train/train", "train/test"),
    ],
)
def test_splits_are_never_classes(train, test, tmp_path):
    fill(tmp_path, f"{train}/cat/1.png", f"{train}/dog/1.png", f"{test}/dog/1.png")
    assert [read(tmp_path, "train"), read(tmp_path, "test")] == [{0: "cat", 1: "dog"}, {2: "dog"}]


@pytest.mark.parametrize(
    "folders",
    [("train_images", "test_images"), ("train/train", "test/test"), ("train", "val", "x")],
)
def test_flat_splits_are_refused(folders, tmp_path):
    fill(tmp_path, *(f"{folder}/1.png" for folder in folders))
    with pytest.raises(ValueError, match="no class folders"):
        read(tmp_path)


def test_classes_that_only_sound_like_splits(tmp_path):
    fill(tmp_path, "freight train/1.png", "test_tube/2024/1.png", "bus/1.png")
    assert read(tmp_path) == {0: "freight train", 1: "test_tube", 2: "bus"}


def test_letter_case_between_splits(tmp_path):
    fill(tmp_path, "train/Cat/1.png", "train/dog/1.png", "test/cat/1.png")
    with pytest.warns(UserWarning, match="letter case"):
        assert read(tmp_path) == {0: "Cat", 1: "dog", 2: "Cat"}
    assert load("folder", tmp_path / "test", like=model(["dog", "Cat"])).labels.tolist() == [1]


def test_folders_named_by_numbers(tmp_path):
    fill(tmp_path, "2/1.png", "10/1.png")
    with pytest.warns(UserWarning, match="sorted as text"):
        assert read(tmp_path) == {0: "2", 1: "10"}
        assert load("folder", tmp_path, "all", task="regression").labels.tolist() == [[10], [2]]


@pytest.mark.parametrize("mark", ["checkpoint.h5", "evaluation.json", "study.db"])
def test_a_runs_folder_is_never_data(mark, tmp_path):
    fill(tmp_path, "cat/1.png", "dog/1.png", "run/curves.png", "runs/a/curves.png")
    (tmp_path / "run" / mark).touch()
    (tmp_path / "runs/a" / mark).touch()
    assert read(tmp_path) == {0: "cat", 1: "dog"}


def test_what_would_mislead_is_said(tmp_path):
    fill(tmp_path, "train/cat/1.png", "train/dog/1.png", "test/unknown/1.png")
    shutil.copytree(tmp_path / "train/cat", tmp_path / "test/cat")
    splits = {split: load("folder", tmp_path, split) for split in ("train", "test")}
    with pytest.warns(UserWarning, match="no training sample has the class 'unknown'"):
        check_classes(splits["train"])
    with pytest.warns(UserWarning, match="1 of the 2 test samples are copies"):
        check_splits(splits)
    with pytest.raises(ValueError, match="one class, 'cat'"):
        check_splits({"train": splits["train"].subset([0])})
    assert describe(splits | {"validation": None}).splitlines() == [
        f"{tmp_path.name}: 2 train, 2 test samples of shape 3×8×8; classification",
        "  3 classes (train/test): cat (1/1), dog (1/0), unknown (0/1)",
    ]


def test_volumes_are_named(tmp_path):
    (tmp_path / "sick").mkdir()
    (tmp_path / "sick/1.nii.gz").touch()
    with pytest.raises(ValueError, match="holds volumes"):
        read(tmp_path)
    np.savez(tmp_path / "x.npz", x=np.zeros((2, 8, 8, 8), np.uint8), y=[0, 1])
    with pytest.warns(UserWarning, match="If they are volumes"):
        load("npz", tmp_path / "x.npz", "all")


def test_a_latin_1_class_is_refused_at_the_start(tmp_path):
    try:
        fill(tmp_path, os.fsdecode(b"caf\xe9/1.png"), "tea/1.png")
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only Unicode")
    with pytest.raises(ValueError, match=r"caf\\xe9 is not UTF-8"):
        read(tmp_path)


def test_a_zip_that_does_not_state_its_encoding(tmp_path):
    fill(tmp_path, "1.png")
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("cafXX/1.png", "thé/1.png"):
            archive.write(tmp_path / "1.png", name)
    assert load("folder", path).classes == ["cafXX", "thé"]
    stated = path.read_bytes()
    path.write_bytes(stated.replace(b"XX/", "é/".encode()))
    assert load("folder", path).classes == ["café", "thé"]
    path.write_bytes(stated.replace(b"XX/", "да/".encode("cp866")))
    assert detect(path) == "folder"
    with pytest.raises(ValueError, match="--encoding"):
        load("folder", path)
    assert load("folder", path, encoding="cp866").classes == ["cafда", "thé"]


@pytest.mark.parametrize(
    "text",
    [
        ",filename,label\n0,2.png,a\n1,0.png,b\n2,1.png,b\n",
        "id,image,label\n0,2,a\n1,0,b\n2,1,b\n",
        "nr,id,label\n0,2,a\n1,0,b\n2,1,b\n",
        "Pets, Kent\nphoto,label\n2,a\n0,b\n1,b\n",
    ],
)
def test_row_numbers_are_not_the_names_of_numbered_pictures(text, tmp_path):
    fill(tmp_path, "0.png", "1.png", "2.png")
    (tmp_path / "labels.csv").write_text(text)
    assert read(tmp_path) == {0: "b", 1: "b", 2: "a"}


def test_one_hot_classes_that_are_numbered_as_the_pictures_are(tmp_path):
    fill(tmp_path, "0.png", "1.png")
    (tmp_path / "_classes.csv").write_text("filename, 0, 1\n0.png, 0, 1\n1.png, 1, 0\n")
    assert read(tmp_path) == {0: "1", 1: "0"}


def test_other_columns_and_other_tables_give_no_labels(tmp_path):
    fill(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "train.csv").write_text("image,age,label\na,3,x\nb,4,y\nlost,5,z\n")
    (tmp_path / "test.csv").write_text("image,age\nc,3\n")
    (tmp_path / "out.csv").write_text('"file","row","class"\n"c.png","","x"\n')
    with pytest.warns(UserWarning, match="test.csv has no labels|no image|no row"):
        data = load("folder", tmp_path, "all")
    assert (levels(data), data.classes) == ([0, 1], ["x", "y"])


def test_splits_below_the_table_and_a_list_of_classes(tmp_path):
    fill(tmp_path, "images/train/a.png", "images/train/b.png", "images/val/c.png")
    (tmp_path / "labels.csv").write_text("file,label\na,cat\nb,dog\nc,cat\n")
    (tmp_path / "classes.txt").write_text("dog\ncat\n")
    assert read(tmp_path, "val") == {2: "cat"}
    assert load("folder", tmp_path).classes == ["dog", "cat"]
    (tmp_path / "labels.csv").write_text("file,label,split\na,cat,train\nb,dog,dev\n")
    with pytest.raises(ValueError, match=r"row 3: the split is .* not 'dev'"):
        read(tmp_path)


def test_a_table_that_names_no_picture(tmp_path):
    fill(tmp_path, "images/a.png", "images/b.png")
    (tmp_path / "labels.csv").write_text("file,label\np.png,cat\nq.png,dog\n")
    with pytest.raises(ValueError, match=r"no row of .*labels\.csv names an image"):
        read(tmp_path)


@pytest.mark.parametrize("train", ["seg_train", "train_images", "seg_train/seg_train"])
def test_a_training_folder_with_no_partner_is_no_class(train, tmp_path):
    fill(tmp_path, f"{train}/cat/1.png", f"{train}/dog/1.png", "seg_pred/1.png")
    with pytest.warns(UserWarning, match="left out, such as .*seg_pred"):
        assert read(tmp_path) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/cat/train train/cat/test test/dog", "has splits inside it"),
        ("images masks", "images may be no class"),
    ],
)
def test_folders_that_may_be_no_classes(folders, message, tmp_path):
    fill(tmp_path, *(f"{folder}/1.png" for folder in folders.split()))
    with pytest.raises(ValueError, match=f"{message}.*--labels folders"):
        read(tmp_path)
    assert len(set(read(tmp_path, labels="folders").values())) == 2


def test_splits_inside_the_classes(tmp_path):
    folders = ("cat/train", "cat/test", "dog/train", "dog/test", "emu")
    fill(tmp_path, *(f"{folder}/1.png" for folder in folders))
    assert read(tmp_path, "train") == {0: "cat", 2: "dog", 4: "emu"}
    assert read(tmp_path, "test") == {1: "cat", 3: "dog"}


def test_the_list_of_classes_in_capitals(tmp_path):
    fill(tmp_path, "cat/a.png", "dog/b.png")
    (tmp_path / "Classes.TXT").write_text("dog\ncat\n")
    assert load("folder", tmp_path, "all").classes == ["dog", "cat"]


def test_a_model_that_knows_nothing_of_its_data(tmp_path):
    fill(tmp_path, "cat/a.png", "dog/b.png")
    like = SimpleNamespace(input_shape=(), classes=[], preprocessing=None)
    assert read(tmp_path, like=like) == {0: "cat", 1: "dog"}


@pytest.mark.parametrize("folders", [("part_1", "part_2"), ("images", "masks")])
def test_folders_that_a_table_contradicts_are_no_classes(folders, tmp_path):
    fill(tmp_path, f"{folders[0]}/a.png", f"{folders[0]}/b.png", f"{folders[1]}/c.png")
    (tmp_path / "metadata.csv").write_text("file,label\na.png,cat\nb.png,dog\nc.png,cat\n")
    with pytest.raises(ValueError, match="--target"):
        read(tmp_path)
    assert read(tmp_path, target="label") == {0: "cat", 1: "dog", 2: "cat"}


@pytest.mark.parametrize("above", ["images/", ""])
def test_a_row_for_a_missing_folder_labels_no_other_image(above, tmp_path):
    fill(tmp_path, *(f"{above}a/{number}.png" for number in (1, 2, 4)))
    rows = f"{above}a/1.png,cat\n{above}a/2.png,dog\n{above}b/4.png,dog\n"
    (tmp_path / "labels.csv").write_text("file,label\n" + rows)
    with pytest.warns(UserWarning, match="1 of 3 rows name no|have no row"):
        assert read(tmp_path) == {0: "cat", 1: "dog"}


def test_images_of_one_name_take_work_in_proportion_to_their_number(tmp_path, monkeypatch):
    fill(tmp_path, *(f"p{number:03}/scan.png" for number in range(120)))
    rows = "".join(f"p{number:03}/scan.png,{'ab'[number % 2]}\n" for number in range(120))
    (tmp_path / "labels.csv").write_text("file,label\n" + rows)
    monkeypatch.setattr("nplayers.datasets.folders.labels._parts", parts := mock.Mock(wraps=_parts))
    assert read(tmp_path) == {number: "ab"[number % 2] for number in range(120)}
    assert parts.call_count < 30 * 120


def test_the_subjects_in_a_table_of_labels_stay_whole(tmp_path):
    fill(tmp_path, *(f"{number:02}.png" for number in range(41)))
    rows = "".join(f"{n:02}.png,p{n // 4},s{n % 5},{'ab'[n % 2]}\n" for n in range(40))
    (tmp_path / "labels.csv").write_text(f"file,patient,site,label\n{rows}40.png,p0,s0,\n")
    for column, group in [(None, lambda n: n // 4), ("site", lambda n: n % 5)]:
        train, test = (read(tmp_path, split, split_by=column) for split in ("train", "test"))
        assert (len(train), len(test)) == (32, 8)
        assert not set(map(group, train)) & set(map(group, test))
    assert load("folder", tmp_path).split_by == "patient"
    assert load("folder", tmp_path, split_by="random").groups is None


def test_copies_of_an_image_stay_on_one_side(tmp_path):
    fill(tmp_path, *(f"{name}/{number}.png" for name in "ab" for number in range(10)))
    for path in list(tmp_path.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    train, test = read(tmp_path, "train"), read(tmp_path, "test")
    assert (len(train), len(test)) == (16, 4)
