"""A command's score is of held-out samples, and stands beside its baseline."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from nplayers.cli import main
from tests.support.tiny import images

TRAIN = "train --model mlp --option width=8 --data data.npz --epochs 2"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    np.savez("data.npz", **dict(zip("xy", images(60, (3, 8, 8)), strict=True)))

    def command(line, status=0):
        result, printed = main(line.split()), capsys.readouterr()
        assert result == status, printed.err
        return printed

    return command


def read(path="run/metrics.json"):
    return json.loads(Path(path).read_text())


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("trained", "asked", "samples"),
    [
        ("--test-size 0.1", "", 6),
        ("--test-size 0.1", "--test-size 0.5", 6),
        ("--test-size 0", "", None),
        ("--test-size 0", "--test-size 0.2", None),
        ("--test-size 0", "--split all", 60),
    ],
)
def test_evaluate_scores_only_what_the_run_held_out(run, trained, asked, samples):
    run(f"{TRAIN} {trained} --validation 0")
    printed = run(f"evaluate run/model.h5 --data data.npz {asked}", 0 if samples else 1)
    if samples:
        assert read("evaluation/evaluation.json")["samples"] == samples
    else:
        assert "100% of these samples were among the model's training samples" in printed.err


@pytest.mark.filterwarnings("default")
def test_an_artifact_away_from_its_run_says_what_it_cannot_know(run):
    run(TRAIN)
    Path("shipped").mkdir()
    shutil.copy("run/model.h5", "shipped")
    assert "not in its run's folder" in run("evaluate shipped/model.h5 --data data.npz").err
    assert read("evaluation/evaluation.json")["accuracy"] == read()["test_accuracy"]
    run(f"{TRAIN} --test-size 0.5 --out other")
    shutil.copy("run/model.h5", "other/stranger.h5")
    assert "not in its run's folder" in run("evaluate other/stranger.h5 --data data.npz").err


@pytest.mark.filterwarnings("default")
def test_copies_of_training_samples_are_left_out_of_the_test_score(run):
    pixels, labels = images(60, (3, 8, 8))
    np.savez(
        "data.npz", x_train=pixels[:45], y_train=labels[:45], x_test=pixels[30:], y_test=labels[30:]
    )
    assert "test set: 15 copies" in run(f"{TRAIN} --validation 0").out
    run("evaluate run/model.h5 --data data.npz")
    assert read()["test_samples"] == read("evaluation/evaluation.json")["samples"] == 15


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("learnable", [True, False])
def test_a_score_stands_beside_its_baseline(run, task, learnable, rng):
    x = rng.normal(size=(400, 2))
    y = (x[:, 0] > 0.5).astype(int)
    test = y[300:] if learnable else (x[300:, 0] < -0.5).astype(int)
    np.savez("data.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=test)
    line = run(f"{TRAIN} --task {task} --epochs 20").out.splitlines()[-3]
    expected = test.std() if task == "regression" else 1 - test.mean()
    assert read()["baseline"] == pytest.approx(expected)
    assert (f"baseline {expected:{'.4g' if task == 'regression' else '.2%'}}") in line
    assert ("does not beat" in line) != learnable


def test_a_model_that_ignores_its_input_keeps_its_checkpoint_and_ships_nothing(run):
    line = "train --model dk --option depth=24 --data data.npz --image-size 50 --epochs 1"
    run(f"{line} --batch-size 8 --max-steps 1 --out short")
    assert "outputs ignore its input" in run(line, 1).err
    assert [path.name for path in Path("run").iterdir()] == ["checkpoint.h5"]
