"""Replacing a file: only one of the same kind, and also while a scanner holds it."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import nplayers as nl
from nplayers import files
from nplayers.artifact import hdf5
from nplayers.artifact.answers import WRITERS, Answer, save_answers

KINDS = (
    *("artifact", "checkpoint", "onnx", "c", "module", "page"),
    *("plot", "predictions", "metrics", "report"),
)
USERS_FILES = {
    "labels.csv": "label\ncat\ndog\n",
    "quoted.csv": '"file","label"\n"a.png","cat"\n',
    "labels.txt": "a.png  3\nb.png  4\n",
    "notes.txt": "Accuracy so far:  lenet 71.5%\n",
    "evaluation.md": "# My evaluation\n",
    "list.json": '[\n{"file": "a.png", "label": 1}\n]',
    "metrics.json": '{"test_accuracy": 0.9, "model": "mine"}',
    "main.c": "/* Written by me. */\n",
    "main.mjs": "// Written by me.\n",
    "index.html": "<!doctype html>\n<title>Mine</title>\n",
    "theirs.onnx": "\x08\x09\x12\x07pytorch",
    "data.zip": "PK\x03\x04",
    "logo.svg": '<?xml version="1.0"?><svg/>',
    "paper.pdf": "%PDF-1.4\n\x00",
}


def test_only_a_file_of_the_same_kind_may_be_replaced(tmp_path):
    for kind in ("artifact", "checkpoint"):
        hdf5.write(tmp_path / kind, kind, {"weight": np.ones(2)})
    nl.export.to_c(nl.fold(nl.Linear(2, 2), (2,)), tmp_path / "c.c")
    released = Path(__file__).parent.parent / "released/2d7536d/table/predictions.csv"
    (tmp_path / "predictions").write_bytes(released.read_bytes())
    h5py.File(tmp_path / "keras", "w").close()
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(b"\x89HDF\r\n")
    for suffix in ("png", "jpg", "tiff", "webp"):
        Image.new("RGB", (8, 8)).save(tmp_path / f"photo.{suffix}")
    (mine := tmp_path / "mine").mkdir()
    for name, content in USERS_FILES.items():
        (mine / name).write_text(content)
    for kind in KINDS:
        for path in [*tmp_path.iterdir(), *mine.iterdir(), tmp_path / "absent"]:
            if path.parent == tmp_path and path.stem in (kind, "empty", "absent"):
                files.check_replaceable(path, kind)
            else:
                with pytest.raises(OSError, match=path.name):
                    files.check_replaceable(path, kind)


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("time", [None, 1.5, "2024-05-01 10:00:00"])
@pytest.mark.parametrize("task", ["classification", "multilabel", "regression", "anomaly"])
def test_new_predictions_replace_those_of_any_task_and_form(task, time, form, tmp_path):
    for name in "first.csv", "second.csv":
        answer = Answer(name, 0, task, [("score", 0.25), ("threshold", 0.125)], time, bool(time))
        save_answers([[answer]], tmp_path / "out", form)
    assert "second.csv" in (tmp_path / "out").read_text()


def test_a_file_that_appears_during_the_write_is_kept(tmp_path):
    path = tmp_path / "out.csv"
    with pytest.raises(FileExistsError), files.writing(path, "predictions"):
        path.write_text("label\n")
    assert path.read_text() == "label\n"


@pytest.mark.parametrize("refusals", [3, 1000])
def test_a_file_that_windows_holds_is_waited_for_but_not_for_ever(refusals, tmp_path, monkeypatch):
    """The mock refuses as Windows does while another process has the target open."""
    path, pauses, replace = tmp_path / "file.txt", [], Path.replace
    path.write_text("old")

    def held(source, target):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied", str(source))
        return replace(source, target)

    def write():
        with files.writing(path, "text") as temporary:
            temporary.write_text("new")

    monkeypatch.setattr(Path, "replace", held)
    monkeypatch.setattr("time.sleep", pauses.append)
    if refusals == 3:
        write()
    else:
        with pytest.raises(PermissionError, match=r"file\.txt"):
            write()
    assert path.read_text() == ("new" if refusals == 3 else "old")
    assert list(tmp_path.iterdir()) == [path]
    assert sum(pauses) < 5
