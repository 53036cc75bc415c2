"""The files of a release's runs and sweeps predict and resume as they did in that release."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.released import runs

HERE = Path(__file__).parent
RUNS = sorted(path.parent for path in HERE.glob("*/*/checkpoint.h5"))
SWEEPS = sorted(path.parent for path in HERE.glob("*/sweeps/*/study.db"))


def each_of(folders):
    return pytest.mark.parametrize(
        "released", folders, indirect=True, ids=lambda path: "-".join(path.relative_to(HERE).parts)
    )


@pytest.fixture
def released(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write_data()
    shutil.copytree(request.param, "run")
    return request.param


def answers(path):
    """By file, row and class; a regression has no class."""
    header, *rows = csv.reader(Path(path).read_text(encoding="utf-8").splitlines())
    found = {}
    for file, row, *cells in rows:
        cells = cells[:-1] if header[-1] == "time" else cells  # A new column: see the changelog.
        if header[2] == "labels":
            pairs = zip(header[3:], cells[1:], strict=True)
        else:
            pairs = zip(cells[::2], cells[1::2], strict=True) if cells[1:] else [(None, *cells)]
        found |= {(Path(file), row, name): float(value) for name, value in pairs}
    return found


def assert_predicts_as(released, folder="run"):
    runs.predict(released.name, folder, "today.csv")
    expected = answers(released / "predictions.csv")
    assert answers("today.csv") == pytest.approx(expected, rel=1e-5, abs=1e-4)


def test_every_run_and_sweep_is_recorded():
    assert {path.name for path in RUNS} == runs.RUNS.keys()
    assert {path.name for path in SWEEPS} == set(runs.SWEEPS)


@each_of(RUNS)
def test_the_artifact_predicts_the_same(released):
    assert_predicts_as(released)


@each_of(RUNS)
def test_the_checkpoint_resumes_to_the_same_model(released, each_engine):
    Path("run/model.h5").unlink()
    runs.resume(released.name, "run")
    assert_predicts_as(released)


@each_of(SWEEPS)
def test_the_same_command_finishes_the_sweep(released):
    pytest.importorskip("optuna")
    runs.sweep(released.name, "run")
    assert_predicts_as(released, "run/trial-001")


def test_a_loop_of_ones_own_goes_on_from_its_checkpoint():
    outputs = runs.loop(HERE / "2d7536d" / "loop.h5", resuming=True)
    np.testing.assert_allclose(outputs, np.load(HERE / "2d7536d" / "loop.npy"), 1e-4, 1e-5)
