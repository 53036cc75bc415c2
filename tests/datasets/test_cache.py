import os
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest

from nplayers.datasets import archives, load
from nplayers.datasets.archives import unpack
from nplayers.datasets.published.download import download


def test_an_npz_replaced_by_one_of_the_same_size_and_time(tmp_path):
    path = tmp_path / "data.npz"
    for value in (1.0, 2.0):
        np.savez(path, x=np.full((2, 3), value), y=[0, 1])
        os.utime(path, (0, 0))
        assert load("npz", path, "all").images[0, 0] == value


def test_a_tar_replaced_by_one_of_the_same_size_and_time(tmp_path):
    (tmp_path / "in").mkdir()
    for text in ("old", "new"):
        (tmp_path / "in/a").write_text(text)
        path = Path(shutil.make_archive(tmp_path / text, "tar", tmp_path / "in"))
        os.utime(path, (0, 0))
        assert (unpack(path.replace(tmp_path / "data.tar")) / "a").read_text() == text


def test_the_lock_holds_on_any_system(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    other = filelock.FileLock(tmp_path / ".entry.lock", timeout=0)
    with archives.filling(tmp_path / "entry"), pytest.raises(filelock.Timeout):
        other.acquire()
    with other:
        assert other.is_locked


def test_a_rename_waits_for_a_scanner(tmp_path, server, monkeypatch):
    """A mock of Windows, which refuses to rename a file that is open."""
    refusals, rename = [], Path.replace

    def replace(source, target):
        if refusals.count(source) < 2:
            refusals.append(source)
            raise PermissionError(13, "Access is denied")
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", replace)
    assert download(server.publish("a", b"one"), tmp_path).read_bytes() == b"one"
    assert (archives.cached("kind", "a", "1", lambda to: (to / "b").touch()) / "b").exists()
    assert len(refusals) == 4
