"""Presets, kinds of data, tasks and engines in pairs, each through everything that follows."""

import shlex
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.datasets.tables import reading
from tests.support.checks import assert_close
from tests.support.crossing import LABELS, NPZ, PRESETS, REGRESSION, read
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.shell import words_of

PLACES = {"c": "--engine c", "numpy": "--engine numpy", "gpu": "--device cuda"}
# The place of each run, and then what corruptions and attacks say: nothing, where they work.
PAIRS = [
    ("fast", "c", "is regression", "is regression"),
    ("tensor", "gpu", "is multilabel", "is multilabel"),
    ("respro", "gpu", "for uint8 images", None),
    ("masked", "numpy", "is regression", "is regression"),
    ("binary", "c", None, None),
    ("sheet", "c", "is multilabel", "is multilabel"),
    ("windows", "gpu", "for uint8 images", None),
    ("signals", "numpy", "for uint8 images", "floats in 0 to 1"),
    ("imported", "gpu", None, None),
]
SHORT = "--epochs 2 --batch-size 12"


def write_onnx(path):
    pytest.importorskip("onnx")
    nl.manual_seed(0)
    layers = nl.Conv2d(3, 4, 4, 4), nl.SiLU(), nl.Flatten(), nl.Linear(64, 3)
    nl.export.to_onnx(nl.fold(nl.Sequential(*layers), (3, 16, 16)), path)


@pytest.fixture
def flags(name, place, files, request):
    """The flags of a run's model and data, of its place, and those that name its own code."""
    if place != "numpy":
        request.getfixturevalue("compiler" if place == "c" else "mock_gpu")
    if name == "imported":
        write_onnx(files / "theirs.onnx")
    own = "--model data/own.py:imported" if name == "imported" else ""
    return f"--model {PRESETS[name]}", PLACES[place], own


@pytest.mark.parametrize(("name", "place", "corruptions", "attacks"), PAIRS)
def test_a_run_through_to_its_exports_and_robustness(
    name, place, corruptions, attacks, flags, command, rng, tmp_path, pytestconfig
):
    model, where, own = flags
    following = command(f"train {model} {SHORT} {where}").out.splitlines()[-1]
    command(f"train {model} {SHORT} {where} --out paused --max-steps 1")
    command(f"train {own} {where} --out paused --resume")
    metrics, resumed = read("run/metrics.json"), read("paused/metrics.json")
    assert all(resumed[key] == metrics[key] for key in ("step_losses", "test_loss"))

    data = following.partition("model.h5")[2]
    command(f"evaluate run/model.h5 {data}")
    key = {"classification": "accuracy", "multilabel": "f1", "regression": "rmse"}[metrics["task"]]
    assert read("evaluation/evaluation.json")[key] == pytest.approx(metrics[f"test_{key}"], 1e-4)

    for line, refusal in (
        (f"robustness run/model.h5 {data} --corruptions contrast", corruptions),
        (f"attack run/checkpoint.h5 {data} {own} {where} --epsilons 0 --attacks fgsm", attacks),
    ):
        assert (refusal or "") in command(line, 1 if refusal else 0).err
    if not corruptions:
        clean = read("robustness/robustness.json")["models"]["run"]["clean"]
        assert 1 - clean == pytest.approx(metrics["test_accuracy"])
    if not attacks:
        assert read("attack/attack.json")["curves"][0]["accuracy"] == [metrics["test_accuracy"]]

    command(f"fold run/checkpoint.h5 layers.h5 --strategy layers {own}")
    program, again = nl.load("run/model.h5"), nl.load("layers.h5")
    assert (again.classes, again.preprocessing) == (program.classes, program.preprocessing)
    record = program.report["trained_on"]
    x = rng.uniform(record["low"], record["high"], (3, *program.input_shape)).astype(np.float32)
    assert_close(again(x), program(x), 2e-4)
    if place == "c" and pytestconfig.getoption("--toolchains"):
        assert_close(program.compile()(x), program(x), 2e-4)
    assert_close(in_onnx_runtime(program, x, tmp_path), program(x), 2e-4)
    if name in ("fast", "sheet"):
        command("fold model.onnx back.h5")
        back = nl.load("back.h5")
        assert (back.report["trained_on"]["task"], back.classes) == (
            record["task"],
            program.classes,
        )


@pytest.mark.parametrize(
    ("name", "place"), [("fast", "numpy"), ("masked", "c"), ("sheet", "gpu"), ("windows", "c")]
)
def test_a_sweep_prints_the_command_that_repeats_its_trial(name, place, flags, command):
    pytest.importorskip("optuna")
    search = "--trials 1 --epochs 1 --min-epochs 1 --batch-sizes 12 --lr-range 1e-3 1e-2"
    printed = command(f"sweep {flags[0]} {flags[1]} {search}").out.splitlines()[-1]
    command(shlex.join(words_of(printed.removeprefix("nplayers "))))
    trial, repeated = (read(f"sweep/{run}/metrics.json") for run in ("trial-000", "best"))
    assert all(repeated[key] == trial[key] for key in ("settings", "step_losses"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"lenet {NPZ}signals.npz", "takes images"),
        (f"cnn-1d {NPZ}pictures.npz", "takes signals"),
        (f"mlp {NPZ}pictures.npz --scales 0.5 1", "global pool"),
        (f"mlp {NPZ}maps.npz {REGRESSION}", "targets of shape (2, 16, 16)"),
        (f"mlp {NPZ}quantities.npz", "multilabel or regression"),
        (f"mlp {NPZ}quantities.npz {REGRESSION} --label-smoothing 0.1", "for classification"),
        (f"mlp {NPZ}quantities.npz {REGRESSION} --class-weights balanced", "no classes"),
        (f"mlp --data data/sheet.csv --target p q {LABELS} --flip", "an axis after the channels"),
        ("resnet18 --pretrained --dataset table --data data/sheet.csv", "takes images"),
    ],
)
def test_a_pair_that_cannot_work_is_refused_before_a_step(line, message, command):
    assert message in command(f"train --model {line}", 1).err
    assert not Path("run").exists()


def test_an_onnx_file_is_sent_to_fold(command):
    write_onnx("theirs.onnx")
    assert "ONNX model, of which `nplayers fold`" in command("robustness theirs.onnx", 1).err


def test_a_run_parses_its_table_once(command, monkeypatch):
    calls, parse = [], reading.Sheet.read
    monkeypatch.setattr(reading.Sheet, "read", lambda *a: calls.append(a) or parse(*a))
    command(f"train --model {PRESETS['sheet']} --epochs 1")
    assert (len(calls), read("run/metrics.json")["test_samples"]) == (1, 8)


def test_flips_that_leave_the_targets_behind_are_refused(command):
    line = f"train --model data/own.py:maps {NPZ}maps.npz {REGRESSION} --epochs 1"
    assert "not their targets" in command(f"{line} --flip", 1).err
    assert "not their targets" not in command(f"{line} --out still").err


def test_a_sweep_that_took_floats_with_their_channels_last_goes_on_so(command, rng, monkeypatch):
    pytest.importorskip("optuna")
    np.savez("x.npz", x=rng.random((40, 8, 8, 3), np.float32), y=np.arange(40) % 2)
    sweep = "sweep --model mlp --dataset npz --data x.npz --epochs 1 --min-epochs 1 --trials"
    with monkeypatch.context() as released:
        released.setattr("nplayers.datasets.arrays.channels_first", lambda samples: samples)
        command(f"{sweep} 1")
    assert "channels last" in command(f"{sweep} 2").err
    assert nl.load("sweep/trial-001/model.h5").input_shape == (8, 8, 3)
