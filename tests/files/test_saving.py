"""What a save leaves alone, and what it clears away."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import nplayers as nl
from nplayers.artifact import hdf5
from nplayers.datasets.archives import cached
from nplayers.native import building
from nplayers.training import History

DIE_IN_A_SAVE = """
import os, sys
import nplayers as nl

os.fsync = lambda file: os._exit(9)
nl.fold(nl.Linear(2, 2), (2,)).save(sys.argv[1])
"""

DIE_IN_A_DRAFT = """
import os, sys
from nplayers.datasets.archives import cached
from nplayers.native.building import load

if sys.argv[1] == "native":
    load("one", "one", lambda: os._exit(9))
cached("images", "one", "one", lambda folder: os._exit(9))
"""


@pytest.fixture
def program():
    return nl.fold(nl.Linear(2, 2), (2,))


def test_a_program_is_not_saved_over_a_checkpoint(tmp_path, program):
    hdf5.write(path := tmp_path / "file.h5", "checkpoint", {"weight": np.ones(2)})
    with pytest.raises(FileExistsError, match="is a checkpoint"):
        program.save(path)
    assert hdf5.read(path, "checkpoint")["weight"].sum() == 2


def test_an_onnx_export_replaces_only_an_earlier_one(tmp_path, program):
    pytest.importorskip("onnx")
    program.save(path := tmp_path / "file.h5")
    with pytest.raises(FileExistsError, match="is an artifact"):
        nl.export.to_onnx(program, path)
    assert nl.load(path).input_shape == (2,)
    for _ in range(2):
        nl.export.to_onnx(program, tmp_path / "file.onnx")


@pytest.mark.parametrize("suffix", ["png", "jpg", "svg", "svgz", "pdf", "eps", "tiff", "webp"])
def test_a_plot_of_any_format_replaces_a_plot_but_no_photograph(tmp_path, suffix):
    pytest.importorskip("matplotlib")
    path, history = tmp_path / f"curves.{suffix}", History(step_losses=[2.0, 1.0])
    for _ in range(2):
        history.plot(path)
    Image.new("RGB", (8, 8)).save(path, "PNG" if "svg" in suffix else None)
    photograph = path.read_bytes()
    with pytest.raises(FileExistsError, match="a plot would overwrite"):
        history.plot(path)
    assert path.read_bytes() == photograph


def test_the_next_save_clears_the_draft_of_a_killed_one(tmp_path, program):
    subprocess.run([sys.executable, "-c", DIE_IN_A_SAVE, tmp_path / "one.h5"], timeout=120)
    assert list(tmp_path.glob(".partial-*"))
    program.save(tmp_path / "two.h5")
    assert list(tmp_path.iterdir()) == [tmp_path / "two.h5"]


@pytest.mark.parametrize("part", ["native", "images"])
def test_the_next_run_clears_the_draft_of_a_killed_one_from_the_cache(part, tmp_path, monkeypatch):
    if part == "native" and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    monkeypatch.setenv("NPLAYERS_CACHE", str(tmp_path))
    subprocess.run([sys.executable, "-c", DIE_IN_A_DRAFT, part], timeout=120)
    assert list(tmp_path.rglob("draft-*"))
    if part == "native":
        building.load("two", "two", lambda: ["int two;"])
    else:
        cached("images", "two", "two", lambda folder: None)
    assert not list(tmp_path.rglob("draft-*"))
