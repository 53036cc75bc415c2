"""Small runs and sweeps, as a release left them.

To record a release, run this file with that release's checkout on PYTHONPATH:

    PYTHONPATH=CHECKOUT python tests/released/runs.py tests/released/RELEASE [NAME...]

A name is a run's, or `sweeps/NAME`, or `loop`. Without any, all are recorded.

Each run gives a checkpoint from the middle of an epoch, the artifact that the release made when it
resumed that, and the artifact's predictions. Each sweep gives its folder as Ctrl-C left it in the
second trial, and the predictions of that trial once the release had finished it. A loop of one's
own gives its checkpoint, and the outputs some steps later.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image

import nplayers as nl
from nplayers.cli import main

CLASSES = np.array(["ant", "bee", "cicada"])
SMALL_CNN = "--model cnn-fast --option widths=(4,4) --option depth=1"
OWN_MODEL = "--model own.py:build"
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
    # Signals with their channels last, which the releases did not move.
    "own": (f"{OWN_MODEL} --dataset npz --data songs.npz --patience 2", "songs.npy"),
    # The releases left out columns of text and of subjects, and did not split by them.
    "multilabel": (
        "--model mlp --option width=8 --data survey.csv --target flies stings --task multilabel",
        "survey.csv",
    ),
}
SWEEPS = ("npz", "wide", "table", "signal")
OWN_SOURCE = """
import nplayers as nl

def build(num_classes, input_shape):
    return nl.Sequential(nl.Conv1d(input_shape[0], num_classes, input_shape[1]), nl.Flatten())
"""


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

    lines = [
        f"{number % 7},{'NSE'[number % 4 % 3]},{joined(row[:2])},{int(label > 0)},{label % 2}"
        for number, (row, label) in enumerate(zip(rows, labels, strict=True))
    ]
    Path("survey.csv").write_text("\n".join(["subject,site,wing,leg,flies,stings", *lines]))

    songs = noise(30, 2, 24) / 8 + 20 * labels[:, None, None]
    np.savez("songs.npz", x=songs.transpose(0, 2, 1) / 64, y=names)
    np.save("songs.npy", songs.transpose(0, 2, 1) / 64)
    Path("own.py").write_text(OWN_SOURCE)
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


def resume(name, folder):
    model = OWN_MODEL if name == "own" else ""
    run(f"train {model} --out {folder} --resume --max-steps 100 --quiet")


def sweep(name, folder, status=0):
    search = "--trials 2 --epochs 2 --min-epochs 2 --optimizers adam --lr-range 0.003 0.03"
    run(f"sweep {RUNS[name][0]} {search} --batch-sizes 5 --out {folder} --quiet", status)


def predict(name, folder, out):
    top = "" if name in ("regression", "multilabel") else "--top 3"
    run(f"predict {folder}/model.h5 {RUNS[name][1]} {top} --format csv --out {out}")


def loop(path, resuming):
    """Three steps, a checkpoint, and three more. Returns the outputs after those."""
    x, labels = (np.arange(36) ** 2 % 19).reshape(9, 4) / 19, np.arange(9) % 3
    nl.manual_seed(int(resuming))
    model = nl.Sequential(nl.Linear(4, 5, bias=False), nl.BatchNorm(5), nl.Tanh(), nl.Linear(5, 3))
    optimizer = nl.AdamW(model.parameters())
    schedule = nl.OneCycleLR(optimizer, max_lr=0.1, total_steps=10)

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            nl.cross_entropy(model.train()(x), labels).backward()
            optimizer.step()
            schedule.step()

    if resuming:
        nl.load_checkpoint(path, model, optimizer=optimizer, schedule=schedule)
    else:
        train()
        nl.save_checkpoint(path, model, (x, labels), optimizer=optimizer, schedule=schedule)
    train()
    return model.eval()(x).numpy()


def record_loop(path):
    np.save(path.with_suffix(".npy"), loop(path.with_suffix(".h5"), resuming=False))


def record_run(name, folder):
    folder.mkdir(parents=True)
    run(f"train {RUNS[name][0]} --epochs 2 --batch-size 5 --max-steps 5 --out run --quiet")
    shutil.copy("run/checkpoint.h5", folder)
    resume(name, "run")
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
        for each in sys.argv[2:] or [*RUNS, *(f"sweeps/{name}" for name in SWEEPS), "loop"]:
            if each == "loop":
                record_loop(destination / each)
            else:
                record = record_run if each in RUNS else record_sweep
                record(Path(each).name, destination / each)
