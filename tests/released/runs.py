"""Small runs of `nplayers train`, as a release left them.

To record a release, run this file with that release's checkout on PYTHONPATH:

    PYTHONPATH=CHECKOUT python tests/released/runs.py tests/released/VERSION

Each run gives a checkpoint from the middle of an epoch, the artifact that the release made when it
resumed that, and the artifact's predictions.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image

from nplayers.cli import main

CLASSES = np.array(["ant", "bee", "cicada"])
RUNS = {
    "npz": "--model dk-cl --option depth=1 --dataset npz --data arrays.npz --image-size 4",
    "folder": "--model tcnn-mini --option neuron=(2,2) --option stages=1 --option block_length=1 "
    "--dataset folder --data pictures --optimizer sgd --lr 0.01 --schedule cosine --crop 1 --flip",
}


def write_data():
    """The same 30 pictures as arrays and as files, by arithmetic that no version changes."""
    labels = np.arange(30) % 3
    pixels = (np.arange(30 * 8 * 8 * 3) ** 2 % 199).astype(np.uint8).reshape(30, 8, 8, 3)
    pixels[np.arange(30), ..., labels] += 50
    np.savez("arrays.npz", x=pixels, y=CLASSES[labels])
    for number, (picture, name) in enumerate(zip(pixels, CLASSES[labels], strict=True)):
        Path("pictures", name).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(picture).save(f"pictures/{name}/{number}.png")


def run(command):
    assert main(command.split()) == 0, command


def resume(name):
    run(f"train --out {name} --resume --max-steps 100 --quiet")


def predict(name, out):
    run(f"predict {name}/model.h5 pictures --top 3 --format csv --out {out}")


def record(name, folder):
    folder.mkdir(parents=True)
    run(f"train {RUNS[name]} --epochs 2 --batch-size 5 --max-steps 5 --out {name} --quiet")
    shutil.copy(f"{name}/checkpoint.h5", folder)
    resume(name)
    shutil.copy(f"{name}/model.h5", folder)
    predict(name, "predictions.csv")
    shutil.copy("predictions.csv", folder)


if __name__ == "__main__":
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_data()
        for each in RUNS:
            record(each, destination / each)
