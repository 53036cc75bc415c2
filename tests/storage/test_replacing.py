"""Replacing a file: only one of the same kind, and also while a scanner holds it."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from nplayers import files, storage


def test_only_a_file_of_the_same_kind_may_be_replaced(tmp_path):
    for kind in ("artifact", "checkpoint"):
        storage.write(tmp_path / kind, kind, {"weight": np.ones(2)})
    h5py.File(tmp_path / "keras", "w").close()
    others = {"onnx": b"\x08\x09\x12", "png": b"\x89PNG\r\n", "zip": b"PK\x03\x04", "empty": b""}
    for name, content in (others | {"text": "é,b\r\n".encode(), "cut": b"\x89HDF\r\n"}).items():
        (tmp_path / name).write_bytes(content)
    for kind in ("artifact", "checkpoint", "onnx", "png", "text"):
        for path in [*tmp_path.iterdir(), tmp_path / "absent"]:
            if path.name in (kind, "empty", "absent"):
                files.check_replaceable(path, kind)
            else:
                with pytest.raises(FileExistsError, match=path.name):
                    files.check_replaceable(path, kind)


@pytest.mark.parametrize("refusals", [3, 1000])
def test_a_file_that_windows_holds_is_waited_for_but_not_for_ever(refusals, tmp_path, monkeypatch):
    """The stand-in refuses as Windows does while another process has the target open."""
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
