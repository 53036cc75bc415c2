"""Small runs and sweeps, as a release left them.

To record a release, run this file with that release's checkout on PYTHONPATH:

    PYTHONPATH=CHECKOUT python tests/released/runs.py tests/released/RELEASE

Each run gives a checkpoint from the middle of an epoch, the artifact that the release made when it
resumed that, and the artifact's predictions. Each sweep gives its folder as Ctrl-C left it in the
second trial, and the predictions of that trial once the release had finished it.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image

from nplayers.cli import main

CLASSES = np.array(["ant", "bee", "cicada"])
SMALL_CNN = "--model cnn-fast --option widths=(4,4) --option depth=1"
# Each run's flags, and the samples that it predicts.
RUNS = {
    "npz": (
        "--model dk-cl --option depth=1 --dataset npz --data arrays.npz --image-size 4",
        "pictures",
    ),
    "folder": (
        "--model tcnn-mini --option neuron=(2,2) --option stages=1 --option block_length=1 "
        "--dataset folder --data pictures --optimizer sgd --lr 0.01 --schedule cosine --crop 1 "
        "--flip",
        "pictures",
    ),
    "wide": (f"{SMALL_CNN} --dataset folder --data wide", "wide"),
    "table": ("--model mlp --option width=8 --data insects.csv --ignore finder", "insects.csv"),
    "regression": (
        "--model mlp --option width=8 --data insects.csv --target mass --task regression "
        "--ignore finder label",
        "insects.csv",
    ),
    "signal": ("--model cnn-1d --option width=2 --data songs.ts", "songs.ts"),
    "recording": ("--model cnn-1d --option width=2 --data flight.csv --window 16", "flight.csv"),
}
SWEEPS = ("wide", "table", "signal")


def write_data():
    """Thirty samples of each kind, by arithmetic that no version changes."""
    labels = np.arange(30) % 3
    names = CLASSES[labels]

    def noise(*shape):
        return (np.arange(np.prod(shape)) ** 2 % 199).reshape(shape)

    for folder, shape in ("wide", (40, 160)), ("pictures", (8, 8)):
        pixels = noise(30, *shape, 3).astype(np.uint8)
        pixels[np.arange(30), ..., labels] += 50
        for number, (picture, name) in enumerate(zip(pixels, names, strict=True)):
            Path(folder, name).mkdir(parents=True, exist_ok=True)
            PIL.Image.fromarray(picture).save(f"{folder}/{name}/{number}.png")
    np.savez("arrays.npz", x=pixels, y=names)

    def joined(values):
        return ",".join(map(str, values))

    rows = noise(30, 4) / 8 + 20 * labels[:, None]
    lines = [f"{joined(row)},{name}" for row, name in zip(rows, names, strict=True)]
    Path("insects.csv").write_text("\n".join(["wing,leg,mass,finder,label", *lines]))

    songs = noise(30, 2, 24) / 8 + 20 * labels[:, None, None]
    lines = [f"{joined(a)}:{joined(b)}:{name}" for (a, b), name in zip(songs, names, strict=True)]
    Path("songs.ts").write_text(
        "\n".join([f"@classLabel true {' '.join(CLASSES)}", "@data", *lines])
    )

    stretches = np.arange(360) // 24 % 3
    steps = noise(360, 2) / 8 + 20 * stretches[:, None]
    lines = [f"{joined(row)},{name}" for row, name in zip(steps, CLASSES[stretches], strict=True)]
    Path("flight.csv").write_text("\n".join(["pitch,roll,label", *lines]))


def run(command, status=0):
    assert main(command.split()) == status, command


def resume(folder):
    run(f"train --out {folder} --resume --max-steps 100 --quiet")


def sweep(name, folder, status=0):
    search = "--trials 2 --epochs 2 --min-epochs 2 --optimizers adam --lr-range 0.003 0.03"
    run(f"sweep {RUNS[name][0]} {search} --batch-sizes 5 --out {folder} --quiet", status)


def predict(name, folder, out):
    top = "" if name == "regression" else "--top 3"
    run(f"predict {folder}/model.h5 {RUNS[name][1]} {top} --format csv --out {out}")


def record_run(name, folder):
    folder.mkdir(parents=True)
    run(f"train {RUNS[name][0]} --epochs 2 --batch-size 5 --max-steps 5 --out run --quiet")
    shutil.copy("run/checkpoint.h5", folder)
    resume("run")
    shutil.copy("run/model.h5", folder)
    predict(name, "run", "predictions.csv")
    shutil.move("predictions.csv", folder)
    shutil.rmtree("run")


def record_sweep(name, folder):
    import optuna

    def interrupt_the_second(trial, value, step):
        if trial.number == 1:
            raise KeyboardInterrupt
        report(trial, value, step)

    report = optuna.Trial.report
    with mock.patch.object(optuna.Trial, "report", interrupt_the_second):
        sweep(name, "sweep", 130)
    shutil.copytree("sweep", folder, ignore=shutil.ignore_patterns("*.png"))
    sweep(name, "sweep")
    predict(name, "sweep/trial-001", "predictions.csv")
    shutil.move("predictions.csv", folder)
    shutil.rmtree("sweep")


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_data()
        for each in RUNS:
            record_run(each, destination / each)
        for each in SWEEPS:
            record_sweep(each, destination / "sweeps" / each)
