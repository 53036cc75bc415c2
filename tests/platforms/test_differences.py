"""Where systems differ: their shells, their paths and their locks."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import nplayers as nl
from nplayers import cli, files, reports
from nplayers.cli import main
from nplayers.datasets.archives import filling
from nplayers.training import Settings
from tests.support.shell import words_of
from tests.support.tiny import write_npz

WORDS = ["run\\model.h5", "Zoë's data\\", "a&b", "size=(2,2)", 'say "so"', "$HOME", "", "--top"]


def test_a_printed_command_can_be_pasted():
    assert words_of(reports.command_line(WORDS)) == WORDS


def test_windows_gets_no_single_quotes(monkeypatch):
    monkeypatch.setattr(reports, "sys", SimpleNamespace(platform="win32"))
    assert reports.command_line(WORDS) == (
        r'''run\model.h5 "Zoë's data\\" "a&b" "size=(2,2)" "say ""so""" "$HOME" "" --top'''
    )


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_wildcards_are_expanded_where_the_shell_leaves_them(platform, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("b [1].png", "a.png", "b 1.png"):
        Path(name).touch()
    typed = ["predict", "*.png", "b [1].png", "*.wav", "--top", "2"]
    monkeypatch.setattr(cli, "sys", SimpleNamespace(platform=platform, argv=["nplayers", *typed]))
    found = ["a.png", "b 1.png", "b [1].png"] if platform == "win32" else ["*.png"]
    assert cli._arguments() == ["predict", *found, *typed[2:]]


def test_a_model_of_ones_own_is_known_again_after_either_slash():
    on_windows = Settings(model="C:\\nets\\mine.py:build", dataset="shapes").to_json()
    assert not Settings(model="nets/mine.py:build", dataset="shapes").changes_from(on_windows, [])
    assert Settings(model="nets/other.py:build", dataset="shapes").changes_from(on_windows, [])


def test_whitening_does_not_depend_on_lapacks_signs(rng, monkeypatch):
    images, eigh, found = rng.random((20, 3, 6, 6)), np.linalg.eigh, []
    for signs in (1, rng.choice([-1, 1], 12)):
        monkeypatch.setattr(np.linalg, "eigh", lambda m, s=signs: (eigh(m)[0], eigh(m)[1] * s))
        (layer := nl.Whitening2d(3, 2)).whiten(images)
        found.append(layer.weight.numpy())
    np.testing.assert_array_equal(*found)


@pytest.fixture
def flock_fails(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.chdir(tmp_path)

    def install(number):
        def flock(*_):
            raise OSError(number, os.strerror(number))

        monkeypatch.setattr(fcntl, "flock", flock)

    return install


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_is_named(number, flock_fails, capsys):
    flock_fails(number)
    assert main(["train", "--model", "lenet-cl", "--data", write_npz("data.npz")]) == 1
    assert "run: its file system has no locks" in capsys.readouterr().err
    with pytest.raises(OSError, match=r"has no locks.*NPLAYERS_CACHE"), filling(Path("cache/a")):
        pass


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_a_file_is_the_lock(flock_fails, monkeypatch):
    """As on Lustre, unless it is mounted with flock."""
    flock_fails(errno.ENOSYS)
    monkeypatch.setattr(files, "_GRACE_SECONDS", 0)
    for _ in range(2):
        with files.owning(Path("model.h5"), "run"):
            refused = pytest.raises(FileExistsError, match=r"in use.*delete \.model\.h5\.lock")
            with refused, files.owning(Path("model.h5"), "run"):
                pass
    assert not list(Path().iterdir())
