"""A stored checkpoint is read once, and refuses each change that it records."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from nplayers.artifact import hdf5
from nplayers.cli import main
from nplayers.training import read_checkpoint
from tests.released import runs

RELEASED = Path(runs.__file__).parent


@pytest.fixture(params=["0.1.0", "2d7536d"])
def released(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write_data()
    shutil.copytree(RELEASED / request.param / "folder", "run")
    return Path("run/checkpoint.h5")


def refusal(capsys, flags=""):
    assert main(f"train --resume --max-steps 6 --quiet {flags}".split()) == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--lr 0.5", "lr was 0.01, not 0.5"),
        ("--no-flip", "flip was True, not False"),
        ("--reflect", "reflect was False, not True"),
        ("--rotate 10", "rotate was 0.0, not 10.0"),
        ("--label-smoothing 0.1", "label_smoothing was 0.0, not 0.1"),
    ],
)
def test_a_released_run_refuses_a_changed_setting(released, capsys, flags, named):
    assert named in refusal(capsys, flags)


def test_every_key_of_a_released_plan_is_still_compared(released, capsys):
    saved = read_checkpoint(released)
    for key in saved.state["plan"]:
        state = copy.deepcopy(saved.state)
        state["plan"][key] = "another"
        replace(saved, state=state).save(released)
        assert f"{key} was another" in refusal(capsys)


def test_a_resume_reads_its_checkpoint_once(released, monkeypatch):
    kinds, read = [], hdf5.read

    def counting(path, kind, *others):
        kinds.append(kind)
        return read(path, kind, *others)

    monkeypatch.setattr(hdf5, "read", counting)
    runs.resume("folder", "run")
    assert kinds.count("checkpoint") == 1
