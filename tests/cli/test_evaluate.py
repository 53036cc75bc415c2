import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nplayers import datasets, layers
from nplayers.cli import main
from nplayers.folding import fold
from tests.support.layouts import save_picture, write_folder

COLOURS = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def colour_model(tmp_path, monkeypatch):
    """An artifact that names the strongest channel."""
    monkeypatch.chdir(tmp_path)
    model = layers.Sequential(layers.AvgPool2d(4), layers.Flatten())
    fold(model, (3, 4, 4), classes=COLOURS).save("model.h5")


def paint(folder, **painted):
    """For each class, a picture in each of the given colours."""
    for name, colours in painted.items():
        for index, colour in enumerate(colours):
            pixels = np.zeros((3, 9, 12), np.uint8)
            pixels[COLOURS.index(colour)] = 200
            save_picture(Path(folder, name, f"{index}.png"), pixels)


def evaluated(*arguments, model="model.h5"):
    assert main(["evaluate", model, "--out", "scores", *map(str, arguments)]) == 0
    return json.loads(Path("scores/evaluation.json").read_text())


def test_scores_by_class_name(capsys, device):
    pytest.importorskip("matplotlib")
    paint("photos/test", blue=["blue", "blue", "green"], red=["red"])
    report = evaluated("--dataset", "folder", "--data", "photos", "--device", device)
    assert report["accuracy"] == 0.75
    assert report["confusion"] == [[1, 0, 0], [0, 0, 0], [0, 1, 2]]
    assert [row["accuracy"] for row in report["classes"]] == [1, None, 2 / 3]
    printed = " ".join(capsys.readouterr().out.split())
    assert "Accuracy 75.00% on 4 samples" in printed
    assert "| blue | 3 | 66.7 |" in printed
    with Image.open("scores/confusion.png") as picture:
        assert picture.format == "PNG"


@pytest.mark.parametrize(
    ("parts", "arguments", "split", "samples"),
    [
        (["train", "val"], ["photos"], "val", 5),
        (["train", "test"], ["photos/test"], "all", 5),
        ([""], ["photos"], "test", 1),
        ([""], ["photos", "--split", "all"], "all", 5),
    ],
)
def test_which_pictures_are_scored_and_that_matplotlib_is_optional(
    parts, arguments, split, samples, capsys, monkeypatch
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    for part in parts:
        paint(f"photos/{part}", red=["red"] * 5)
    report = evaluated("--dataset", "folder", "--data", *arguments)
    assert (report["split"], report["samples"]) == (split, samples)
    printed = capsys.readouterr()
    assert ("held-out 20%" in printed.out) == (samples == 1)
    assert ".[plot]" in printed.err


def test_a_class_that_the_model_lacks_is_named(capsys):
    paint("photos/test", mauve=["red"])
    assert main(["evaluate", "model.h5", "--dataset", "folder", "--data", "photos"]) == 1
    assert "'mauve'" in capsys.readouterr().err


def train(*arguments):
    assert main(["train", "--out", "run", "--quiet", *map(str, arguments)]) == 0
    return json.loads(Path("run/metrics.json").read_text())


def test_from_a_folder_of_pictures_to_predictions(capsys):
    for split, size in [("train", 600), ("test", 100)]:
        shapes = datasets.load("shapes", split=split, size=size)
        write_folder(Path("photos", split), shapes.images, shapes.labels, shapes.classes)
    data = ["--dataset", "folder", "--data", "photos"]
    metrics = train("--model", "lenet-cl", "--epochs", 6, "--batch-size", 16, *data)
    report = evaluated(*data, model="run/model.h5")
    capsys.readouterr()
    assert main(["predict", "run/model.h5", "photos/test", "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    right = [Path(row["file"]).parent.name == row["predictions"][0]["class"] for row in rows]
    assert np.mean(right) == report["accuracy"] == metrics["test_accuracy"] > 0.3


@pytest.mark.parametrize(
    ("shape", "first"), [((2, 16), "Conv1d(2, 4, 16)"), ((1, 3, 3, 3), "Conv3d(1, 4, 3)")]
)
def test_from_arrays_to_predictions(shape, first, rng, capsys):
    labels = np.arange(200) % 2
    inputs = rng.normal(size=(200, *shape)) + 2 * labels.reshape(-1, *[1] * len(shape))
    np.savez("readings.npz", x=inputs, y=np.array(["calm", "shaking"])[labels])
    np.save("one.npy", inputs[1])
    Path("mine.py").write_text(
        "from nplayers.layers import *\n"
        f"def build(): return Sequential({first}, Flatten(), Linear(4, 2))\n"
    )
    data = ["--dataset", "npz", "--data", "readings.npz"]
    train("--model", "mine.py:build", "--epochs", 5, "--batch-size", 16, "--lr", 0.05, *data)
    assert evaluated(*data, model="run/model.h5")["accuracy"] > 0.9
    capsys.readouterr()
    assert main(["predict", "run/model.h5", "one.npy"]) == 0
    assert capsys.readouterr().out.startswith("one.npy  shaking ")
