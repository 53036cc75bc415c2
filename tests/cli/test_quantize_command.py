"""`nplayers quantize`, from a run or from flags, and the other commands on its result."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.cli import main
from nplayers.scoring import held_out, quantization_report


@pytest.fixture(autouse=True)
def run(tmp_path, monkeypatch, rng):
    """A run on a table with gaps and categories."""
    monkeypatch.chdir(tmp_path)
    rows = ["size,weight,color,kind"]
    for size, weight in rng.normal((5, 900), (1, 200), (300, 2)):
        color, shown = rng.choice(["red", "green", "blue"]), "" if weight < 700 else f"{weight:.1f}"
        rows.append(f"{size:.3f},{shown},{color},{'ab'[int(size + (color == 'red') > 5.3)]}")
    Path("rows.csv").write_text("\n".join(rows))
    flags = ["--data", "rows.csv", "--target", "kind", "--epochs", "8", "--engine", "numpy"]
    assert main(["train", "--out", "run", "--quiet", *flags]) == 0


def test_a_run_is_quantized_on_its_own_training_rows(capsys, monkeypatch):
    seen = []
    monkeypatch.setattr(
        quantization_report, "quantize", lambda p, x: seen.append(x) or nl.quantize(p, x)
    )
    assert main(["quantize", "run/model.h5", "run/small.h5"]) == 0
    printed = capsys.readouterr().out
    assert all(title in printed for title in ("accuracy", "file, bytes", "RAM in C"))
    program, small = nl.load("run/model.h5"), nl.load("run/small.h5")
    test = nl.datasets.load("table", "rows.csv", "test", like=program)
    assert not {row.tobytes() for row in test.images} & {row.tobytes() for row in seen[0].images}
    assert np.isnan(test.images).any()
    assert small.report["quantization"]["layers"]["int8"]
    exact, rounded = program(test.images), small(test.images)
    assert np.abs(rounded - exact).max() < 0.08 * np.abs(exact).max()  # A classifier's limit.
    is_clear = np.ptp(exact, axis=1) > 0.5
    assert is_clear.mean() > 0.8 and (rounded.argmax(1) == exact.argmax(1))[is_clear].all()
    assert main(["predict", "run/small.h5", "rows.csv"]) == 0
    assert main(["evaluate", "run/small.h5", "--data", "rows.csv"]) == 0
    assert main(["inspect", "run/small.h5"]) == 0


def test_samples_without_labels_and_what_is_refused(capsys):
    shutil.copy("run/model.h5", "alone.h5")
    np.save("x.npy", nl.datasets.load("table", "rows.csv", like=nl.load("alone.h5")).images)
    assert main(["quantize", "alone.h5", "small.h5", "--data", "x.npy"]) == 0
    assert "no score" in capsys.readouterr().err
    for name in "rows-train.csv", "rows-test.csv":
        shutil.copy("rows.csv", name)
    Path("away").mkdir()
    shutil.copy("alone.h5", "away")
    for arguments, message in [
        ("away/alone.h5 out.h5", "--data PATH"),
        ("alone.h5 out.h5 --data rows-test.csv", "is a test set"),
        ("small.h5 out.h5 --data x.npy", "quantized already"),
        ("run/model.h5 run/model.h5", "another name"),
        ("run/model.h5 run/checkpoint.h5", "checkpoint"),
        ("run/model.h5 out.c", "writes an artifact"),
    ]:
        assert main(["quantize", *arguments.split()]) == 1
        assert message in capsys.readouterr().err
    assert not Path("out.h5").exists()


def test_each_command_suggests_the_next_one_up_to_c(capsys):
    words, ran = ["fold", "run/checkpoint.h5", "run/again.h5"], []
    while words:
        capsys.readouterr()
        assert main(words) == 0
        ran.append(words[0])
        hint = capsys.readouterr().out.splitlines()[-1].partition("next: nplayers ")[2]
        words = shlex.split(hint.replace("\\", "/"))
    assert ran == ["fold", "quantize", "export"]
    assert "NET_RAW_BYTES" in Path("run/net.h").read_text(encoding="utf-8").upper()


@pytest.mark.parametrize("command", [["inspect"], ["evaluate", "--data", "rows.csv"]])
def test_a_model_without_its_run_is_not_sent_to_quantize(command, capsys):
    shutil.copy("run/model.h5", "alone.h5")
    shutil.rmtree("run")
    assert main([*command, "alone.h5"]) == 0
    assert capsys.readouterr().out.endswith("\nnext: nplayers export alone.h5 net.c\n")


def test_a_model_beside_a_checkpoint_that_cannot_name_its_data_is_not_sent_to_quantize(capsys, rng):
    model = nl.Sequential(nl.Linear(3, 2))
    data = rng.normal(size=(20, 3)), np.arange(20) % 2
    nl.fit(model, data, epochs=1, checkpoint="checkpoint.h5", progress=False)
    assert main(["fold", "checkpoint.h5", "fitted.h5"]) == 0
    shutil.copy("run/model.h5", "other.h5")
    shutil.rmtree("run")
    for name in ("fitted.h5", "other.h5"):
        assert main(["quantize", name, "out.h5"]) == 1
        assert main(["inspect", name]) == 0
        assert capsys.readouterr().out.endswith(f"\nnext: nplayers export {name} net.c\n")


def test_the_data_is_opened_once_for_calibrating_and_scoring(monkeypatch, capsys):
    opened, splits_of = [], held_out.splits_of
    monkeypatch.setattr(
        held_out, "splits_of", lambda *a, **k: opened.append(a) or splits_of(*a, **k)
    )
    assert main(["quantize", "run/model.h5", "small.h5"]) == 0
    assert len(opened) == 1 and "accuracy" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["run/model.h5", "beside.h5"])
def test_evaluate_scores_the_runs_own_data_by_default(model):
    shutil.copy("run/model.h5", "beside.h5")
    assert main(["evaluate", model]) == 0
    run, again = (
        json.loads(Path(name).read_bytes())
        for name in ("run/metrics.json", "evaluation/evaluation.json")
    )
    assert (again["samples"], again["accuracy"]) == (run["test_samples"], run["test_accuracy"])


def test_predict_suggests_a_command_but_never_among_its_answers(capsys, monkeypatch):
    hint = f"next: nplayers quantize {Path('run/model.h5')} {Path('run/model_int8.h5')}\n"
    assert main(["predict", "run/model.h5", "rows.csv", "--out", "answers.csv"]) == 0
    assert capsys.readouterr().out == f"saved answers.csv\n{hint}"
    monkeypatch.setattr("nplayers.cli.predict.on_terminal", lambda: True)
    assert main(["predict", "run/model.h5", "rows.csv", "--format", "json"]) == 0
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)) == 300 and printed.err == hint


def test_an_image_model_too_large_for_a_microcontroller_is_sent_to_a_page(capsys):
    images = nl.datasets.load("shapes", size=20)
    model = nl.Sequential(nl.Flatten(), nl.Linear(3072, 400), nl.ReLU(), nl.Linear(400, 10))
    nl.fit(model, images, epochs=1, lr=1e-5, progress=False)
    nl.quantize(nl.fold(model, images.sample_shape), images).save("large.h5")
    assert main(["inspect", "large.h5"]) == 0
    assert capsys.readouterr().out.endswith("next: nplayers export large.h5 large.html\n")
