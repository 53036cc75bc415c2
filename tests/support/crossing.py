"""The runs that `tests/crossing` takes through every command. Its fixtures write their data."""

import json
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl

NPZ, FOLDER = "--dataset npz --data data/", "--dataset folder --image-size 16 --data data/"
REGRESSION, LABELS = "--task regression", "--task multilabel --class-weights balanced"
PRESETS = {
    "fast": f"cnn-fast --option widths=4,8 {NPZ}quantities.npz {REGRESSION} --scales 0.5 1",
    "tensor": f"tcnn-fast --option widths=4, {NPZ}odd.npz {LABELS}",
    "respro": f"lenet-cl {NPZ}floats.npz --class-weights 1,2,3 --clip-grad-norm 1",
    "masked": f"lenet-masked {FOLDER}aged --target age {REGRESSION} --loss l1",
    "binary": f"lenet-binary {FOLDER}photos --optimizer muon",
    "sheet": f"mlp --option width=8 --data data/sheet.csv --target p q {LABELS}",
    "windows": "cnn-1d --option width=2 --data data/recording.csv --target kind --window 8",
    "signals": f"cnn-1d --option width=2 {NPZ}signals.npz --crop 2 --reflect --flip",
    "imported": f"data/own.py:imported {NPZ}pictures.npz --optimizer muon",
}

# Each of these data sets has five groups, of which one is held out for testing.
TABLE, LOGS, SOUNDS = "--data data/visits.csv", "--data data/logs", "--data data/words"
WINDOWS = f"{LOGS} --target label --window 16"
CLASSIFIERS = {
    "table": f"{TABLE} --model mlp --option width=4 --option members=1 --option depth=1",
    "sound": f"{SOUNDS} --model cnn-audio --option width=2 --option n_mels=8",
    "gru": f"{WINDOWS} --hop 16 --model data/own.py:gru",
    "lstm": "--data data/scans --image-size 8 --split-by ward --model data/own.py:lstm",
}
DETECTORS = {
    "row detector": f"{TABLE} --task anomaly --normal well",
    "log detector": f"{WINDOWS} --hop 8 --task anomaly --normal walk",
    "sound detector": f"{SOUNDS} --task anomaly --normal low",
}
# With SGD, since Adam and Muon magnify rounding, and hide a wrongly scaled gradient.
SGD = "--epochs 2 --batch-size 6 --optimizer sgd --lr 0.01"
FEATURES = {name: f"{flags} {SGD}" for name, flags in CLASSIFIERS.items()} | DETECTORS
# The int8 files have float layers too, so one float file will do.
ARTIFACTS = [*((name, "small.h5") for name in FEATURES), ("sound detector", "model.h5")]


def read(path):
    return json.loads(Path(path).read_text())


def flag(name, key):
    """One flag of a feature's run, with its value."""
    words = FEATURES[name].split()
    return f"{key} {words[words.index(key) + 1]}" if key in words else ""


def held_out(run):
    """The test set of the run in a folder."""
    saved = nl.training.read_checkpoint(run / "checkpoint.h5")
    dataset, options = saved.settings["dataset"], saved.settings["data_options"]
    return nl.datasets.load(dataset, run / saved.settings["data_path"], "test", **options)


def assert_same_course(run, reference, rounding=1e-4):
    """The runs in two folders have one split, and to rounding, the same losses."""
    found, wanted = (read(Path(folder, "metrics.json")) for folder in (run, reference))
    assert all(found[key] == wanted[key] for key in ("split_by", "test_samples"))
    for key in "step_losses", "validation_loss", "test_loss":
        assert found[key] == pytest.approx(wanted[key], rel=rounding), (run, key)


def assert_same_answers(found, wanted, rounding=1e-4):
    """Two results of `predict`, of a classifier or a detector."""
    assert [each[0] for each in found] == [each[0] for each in wanted]
    for (_, ours), (_, theirs) in zip(found, wanted, strict=True):
        assert ours == pytest.approx(theirs, rel=rounding, abs=rounding)


def floats(samples):
    """Samples as the floats that an export takes."""
    return samples / np.float32(255) if samples.dtype == np.uint8 else samples
