import os
import subprocess
import sys

import numpy as np
import pytest

from nplayers import files
from nplayers.artifact import hdf5

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")

SAVE_TOO_MUCH = """
import resource, signal, sys
import numpy as np
from nplayers.artifact import hdf5

signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
hdf5.write(sys.argv[1], sys.argv[2], {"weight": np.ones(100_000)})
"""

HOLD_OPEN = """
import sys, h5py

with h5py.File(sys.argv[1]) as file:
    print("open", flush=True)
    sys.stdin.readline()
    print(file["arrays/0"][()].sum())
"""

WRITE_SLOWLY = """
import sys
from nplayers import files

with files.writing(sys.argv[1], "text") as temporary:
    temporary.write_text("slow")
    print("writing", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture(params=["artifact", "checkpoint"])
def kind(request):
    return request.param


@pytest.fixture
def old(tmp_path, kind):
    hdf5.write(tmp_path / "file.h5", kind, {"weight": np.ones(5)})
    return tmp_path / "file.h5"


def save_too_much(path, kind, at_the_limit):
    command = [sys.executable, "-B", "-c", SAVE_TOO_MUCH, path, kind, at_the_limit]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@posix_only
def test_a_full_disk_leaves_the_old_file_and_nothing_else(old, kind):
    result = save_too_much(old, kind, "SIG_IGN")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith(f"File too large: '{old}'")
    assert hdf5.read(old, kind)["weight"].sum() == 5
    assert list(old.parent.iterdir()) == [old]


@posix_only
def test_a_kill_in_the_middle_of_a_save_leaves_the_old_file(old, kind):
    assert save_too_much(old, kind, "SIG_DFL").returncode < 0
    assert hdf5.read(old, kind)["weight"].sum() == 5
    assert list(old.parent.glob(".partial-*"))
    hdf5.write(old, kind, {})
    assert list(old.parent.iterdir()) == [old]


def test_the_draft_of_a_live_process_stays_however_old(tmp_path):
    command = [sys.executable, "-c", WRITE_SLOWLY, tmp_path / "slow.txt"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        os.utime(next(tmp_path.glob(".partial-*")), (0, 0))
        hdf5.write(tmp_path / "file.h5", "artifact", {})
        other.communicate(b"\n", timeout=120)
    assert (tmp_path / "slow.txt").read_text() == "slow"


def test_a_draft_without_a_lock_goes_once_it_is_old(tmp_path):
    names = [".partial-0123456789ab.h5", ".partial-results.txt", ".partial-ba9876543210.h5"]
    for name in names:
        (tmp_path / name).write_text("half")
    for name in names[:2]:
        os.utime(tmp_path / name, (0, 0))
    hdf5.write(tmp_path / "file.h5", "artifact", {})
    assert {path.name for path in tmp_path.iterdir()} == {"file.h5", *names[1:]}


@posix_only
def test_saving_over_a_file_that_another_process_has_open(old, kind):
    command = [sys.executable, "-c", HOLD_OPEN, old]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        hdf5.write(old, kind, {"weight": np.ones(9)})
        assert float(other.communicate(b"\n", timeout=120)[0]) == 5
    assert hdf5.read(old, kind)["weight"].sum() == 9


def test_an_interrupt_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "plot.png"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), files.writing(path, "text") as temporary:
        assert temporary.suffix == ".png"
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_missing_folders_are_made(tmp_path):
    with files.writing(tmp_path / "a" / "b" / "c.txt", "text") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "a" / "b" / "c.txt").read_text() == "new"


@posix_only
def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    with files.writing(link, "text") as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600


@posix_only
def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        hdf5.write(tmp_path / "pipe", "artifact", {})
    with pytest.raises(IsADirectoryError, match="is a folder"):
        hdf5.write(tmp_path, "artifact", {})
