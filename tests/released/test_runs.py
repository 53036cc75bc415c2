"""The files of a release's runs predict and resume as they did in that release."""

import csv
import shutil
from pathlib import Path

import pytest

from tests.released import runs

RECORDS = sorted(path.parent for path in Path(__file__).parent.glob("*/*/checkpoint.h5"))


@pytest.fixture(params=RECORDS, ids=lambda path: f"{path.parent.name}-{path.name}")
def released(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs.write_data()
    shutil.copytree(request.param, "run")
    return request.param


def probabilities(path):
    """By file and class."""
    _, *rows = csv.reader(Path(path).read_text(encoding="utf-8").splitlines())
    return {(Path(row[0]), row[i]): float(row[i + 1]) for row in rows for i in (2, 4, 6)}


def assert_predicts_as(released):
    runs.predict("run", "today.csv")
    expected = probabilities(released / "predictions.csv")
    assert probabilities("today.csv") == pytest.approx(expected, abs=1e-4)


def test_every_run_is_recorded():
    assert {path.name for path in RECORDS} == runs.RUNS.keys()


def test_the_artifact_predicts_the_same(released):
    assert_predicts_as(released)


def test_the_checkpoint_resumes_to_the_same_model(released, each_engine):
    Path("run/model.h5").unlink()
    runs.resume("run")
    assert_predicts_as(released)
