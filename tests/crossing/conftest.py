"""A folder with a tiny data set of each kind, and a way to run commands in it."""

import csv
import shlex
import sys

import numpy as np
import pytest
from PIL import Image

from nplayers.cli import main
from tests.support.tiny import images

OWN_MODELS = """
import nplayers as nl

def imported():
    return nl.from_onnx(__file__.replace("own.py", "theirs.onnx"))

def maps():
    return nl.Conv2d(3, 2, 3, padding=1)
"""


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("crossing"), np.random.default_rng(0)
    pixels, labels = images(40, (3, 16, 16))
    arrays = {
        "pictures": (pixels, labels),
        "floats": (pixels / np.float32(255), labels),
        "odd": (images(40, (2, 9, 13))[0], np.c_[labels == 0, labels > 0, labels < 2]),
        "quantities": (pixels, np.c_[1000 + 50 * labels, labels / 1000]),
        "maps": (pixels, pixels[:, :2] / 255),
        "signals": (rng.normal(size=(40, 2, 20)), np.array(["a", "b", "c"])[labels]),
    }
    for name, (x, y) in arrays.items():
        np.savez(folder / f"{name}.npz", x=x, y=y)
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        for path in folder / f"photos/{'xyz'[label]}/{number}.png", folder / f"aged/{number}.png":
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture.transpose(1, 2, 0)).save(path)
    ages = ([f"{number}.png", 20.5 + label] for number, label in enumerate(labels))
    write_csv(folder / "aged/labels.csv", ["file", "age"], ages)
    rows = ([1e4 + k + rng.normal(), *rng.random(2), int(k > 0), int(k < 2)] for k in labels)
    write_csv(folder / "sheet.csv", ["a", "b", "c", "p", "q"], rows)
    steps = ([*rng.random(2), "xy"[step // 20 % 2]] for step in range(200))
    write_csv(folder / "recording.csv", ["a", "b", "kind"], steps)
    (folder / "own.py").write_text(OWN_MODELS)
    return folder


@pytest.fixture
def command(files, tmp_path, monkeypatch, capsys):
    """Runs a command line, in which the data's folder is `data`, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "matplotlib", None)

    def run(line, status=0):
        words = shlex.split(line.replace(" data/", f" {shlex.quote(str(files))}/"))
        found, printed = main(words), capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run
