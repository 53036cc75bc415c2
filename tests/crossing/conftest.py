"""A folder with a tiny data set of each kind, a way to run commands on it, and shared runs."""

import csv
import shlex
import sys

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

from nplayers.cli import main
from tests.support.crossing import FEATURES
from tests.support.tiny import images

OWN_MODELS = """
import nplayers as nl

def imported():
    return nl.from_onnx(__file__.replace("own.py", "theirs.onnx"))

def maps():
    return nl.Conv2d(3, 2, 3, padding=1)

class Last(nl.Module):
    def __init__(self, cell, features, classes, **options):
        self.cell = cell(features, 8, batch_first=True, **options)
        self.head = nl.Linear(16 if options.get("bidirectional") else 8, classes)

    def forward(self, x):
        return self.head(self.cell(x.flatten(1, -2).transpose(1, 2))[0][:, -1])

def gru():
    return nl.Sequential(nl.BatchNorm1d(2), Last(nl.GRU, 2, 2, num_layers=2, dropout=0.2))

def lstm():
    return Last(nl.LSTM, 24, 3, bidirectional=True)
"""


def write_csv(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def write_arrays(folder, rng):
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


def write_images(folder):
    pixels, labels = images(40, (3, 16, 16))
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        for place in f"photos/{'xyz'[label]}", "aged", "scans":
            (folder / place).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture.transpose(1, 2, 0)).save(folder / place / f"{number}.png")
    ages = ([f"{number}.png", 20.5 + label] for number, label in enumerate(labels))
    write_csv(folder / "aged/labels.csv", ["file", "age"], ages)
    scans = ([f"{n}.png", "xyz"[label], f"ward {n % 5}"] for n, label in enumerate(labels))
    write_csv(folder / "scans/labels.csv", ["file", "label", "ward"], scans)


def write_tables(folder, rng):
    labels = np.arange(40) % 3
    rows = ([1e4 + k + rng.normal(), *rng.random(2), int(k > 0), int(k < 2)] for k in labels)
    write_csv(folder / "sheet.csv", ["a", "b", "c", "p", "q"], rows)
    steps = ([*rng.random(2), "xy"[step // 20 % 2]] for step in range(200))
    write_csv(folder / "recording.csv", ["a", "b", "kind"], steps)
    visits = []
    for n in range(60):
        is_ill, town = n // 5 % 3 == 0, ("Ely", "Rye", "Looe", "Bude")[n % 4]
        pulse = round(rng.normal(70 + 30 * is_ill, 5), 1) if n % 7 else ""
        inputs = town, pulse, round(rng.normal(37 + 2 * is_ill, 0.3), 2)
        visits.append([f"patient {n % 5}", *inputs, "ill" if is_ill else "well"])
    write_csv(folder / "visits.csv", ["patient", "town", "pulse", "heat", "label"], visits)


def write_recordings(folder, rng):
    """Five subjects each give a log and twelve sounds. In half of each, the pace is doubled."""
    sounds = []
    for subject in range(5):
        paces = np.repeat([0.5, 1], 72)
        angles = np.cumsum(paces)
        swings = 100 + np.c_[np.sin(angles), np.cos(angles)] + rng.normal(0, 0.2, (144, 2))
        rows = (
            [10 * step, f"user {subject}", *swings[step].round(3), "run" if pace == 1 else "walk"]
            for step, pace in enumerate(paces)
        )
        write_csv(folder / f"logs/{subject}.csv", ["time", "subject", "x", "y", "label"], rows)
    (folder / "words").mkdir()
    for n in range(60):
        sound = np.sin(np.arange(400 - n) * (0.5, 1)[n % 2] + n) + rng.normal(0, 0.1, 400 - n)
        wavfile.write(folder / f"words/{n}.wav", 4000, (sound * 5000).astype(np.int16))
        sounds.append([f"{n}.wav", ("low", "high")[n % 2], f"speaker {n % 5}"])
    write_csv(folder / "words/labels.csv", ["file", "label", "speaker"], sounds)


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("crossing"), np.random.default_rng(0)
    write_arrays(folder, rng)
    write_images(folder)
    write_tables(folder, rng)
    write_recordings(folder, rng)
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


@pytest.fixture
def run_of(files, command):
    """Gives the folder of a feature's reference run, with its int8 small.h5. Each is made once."""

    def folder(name):
        place = f"data/runs/{name.replace(' ', '-')}"
        if not (found := files / place.removeprefix("data/")).exists():
            command(f"train {FEATURES[name]} --engine numpy --out {place}")
            command(f"quantize {place}/model.h5 {place}/small.h5")
        return found

    return folder


@pytest.fixture
def run(name, run_of):
    return run_of(name)
