"""With no flag, a table's score is one that new subjects, later rows or new samples would get."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main

pytestmark = pytest.mark.filterwarnings("default")
QUICK = "--epochs 20 --option width=32"
MEMORIZING = "--epochs 100 --option members=1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    def command(line, status=0):
        result, printed = main(line.split()), capsys.readouterr()
        assert result == status, printed.err
        return printed.out + printed.err

    return command


def write(path, **columns):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def features(x):
    return dict(zip("abcdefgh", x.round(4).T, strict=False))


def read(path="run/metrics.json"):
    return json.loads(Path(path).read_text())


def subjects(rng, name="subject"):
    """A label that has nothing to do with the features, which only tell the subjects apart."""
    who = np.arange(1000) // 10
    x = rng.normal(size=(100, 8))[who] + 0.05 * rng.normal(size=(1000, 8))
    write("t.csv", **{name: who}, **features(x), label=np.array(["x", "y"])[who % 2])


def test_subjects_stay_whole_and_widen_the_interval(run, rng):
    subjects(rng)
    assert "95% interval" in run(f"train --data t.csv {QUICK} --cv 3")
    honest = read()
    low, high = honest["test_interval"]
    assert (honest["split_by"], honest["test_samples"]) == ("subject", 200)
    assert low < 0.5 < high and high - low > 0.3
    assert len(honest["cv"]) == 3 and np.mean(honest["cv"]) < 0.65
    run(f"train --data t.csv {QUICK} --split-by random --out random")
    flattered = read("random/metrics.json")
    assert (flattered["split_by"], flattered["test_accuracy"] > 0.9) == ("random", True)


def test_a_column_of_another_name_is_asked_for_and_holds_for_evaluate(run, rng):
    subjects(rng, "litter")
    assert "name its column with --split-by" in run("train --data t.csv --epochs 1 --out random")
    run(f"train --data t.csv {QUICK} --split-by litter")
    run("evaluate run/model.h5 --data t.csv")
    scored = read("evaluation/evaluation.json")
    assert (scored["accuracy"], scored["interval"]) == (
        read()["test_accuracy"],
        read()["test_interval"],
    )


def test_time_runs_forwards(run, rng):
    walks = rng.normal(size=(1000, 7)).cumsum(axis=0)
    days = np.datetime64("2020-01-01") + np.arange(1000)
    order = rng.permutation(1000)
    write("t.csv", date=days[order], **features(walks[order, 1:]), y=walks[order, 0])
    assert "does not beat" in run(f"train --data t.csv --task regression {QUICK}")
    assert (read()["split_by"], read()["test_r2"] < 0) == ("date", True)


def test_each_row_four_times(run, rng):
    x, y = rng.normal(size=(300, 8)).repeat(4, 0), rng.integers(2, size=300).repeat(4)
    write("t.csv", **features(x), label=y)
    run(f"train --data t.csv {QUICK}")
    assert read()["test_samples"] == pytest.approx(240, abs=4) and read()["test_accuracy"] < 0.68
    model = nl.Sequential(nl.Linear(8, 128), nl.ReLU(), nl.Linear(128, 2))
    history = nl.fit(model, (x, y), 0.2, epochs=30, lr=0.02, seed=0, progress=False)
    assert history.epochs[-1].validation_accuracy < 0.68 < 0.9 < 1 - history.epochs[-1].train_loss


def test_a_test_file_of_mostly_training_rows(run, rng):
    x, y = rng.normal(size=(500, 8)), rng.integers(2, size=500)
    write("train.csv", **features(x[:400]), label=y[:400])
    write("test.csv", **features(x[100:]), label=y[100:])
    line = run(f"train --data train.csv {MEMORIZING} --validation 0").splitlines()[-3]
    assert (read()["split_by"], read()["test_samples"]) == ("given", 100)
    assert read()["test_accuracy"] < 0.65 < 0.7 < read()["test_with_copies"]
    assert f"with the copies of training samples, {read()['test_with_copies']:.2%}" in line


def test_a_file_that_was_sorted_after_training_gives_the_same_score(run, rng):
    x, y = rng.normal(size=(300, 8)), rng.integers(2, size=300)
    write("t.csv", **features(x), label=y)
    run(f"train --data t.csv {QUICK}")
    order = np.argsort(x[:, 0])
    write("t.csv", **features(x[order]), label=y[order])
    run("evaluate run/model.h5 --data t.csv")
    scored = read("evaluation/evaluation.json")
    assert (scored["samples"], scored["accuracy"]) == (60, read()["test_accuracy"])
    assert scored["auc"] == pytest.approx(read()["test_auc"])
