"""A run owns its folder, checks its artifact, and knows its data in later commands."""

import csv
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact import hdf5
from nplayers.cli import main
from nplayers.datasets.splits import BY_POSITION
from nplayers.training import Settings, run_experiment
from tests.support.layouts import save_picture
from tests.support.shell import words_of
from tests.support.tiny import images, write_npz

pytestmark = pytest.mark.filterwarnings("default")
MODEL = """
import math
import nplayers as nl
from nplayers.datasets.splits import BY_POSITION

def build(num_classes, input_shape):
    return nl.Sequential(nl.Flatten(), nl.Linear(math.prod(input_shape), num_classes))
"""
DATA = "--dataset npz --data data.npz"
TRAIN = f"train --model mine.py:build {DATA} --epochs 2 --batch-size 16"
SWEEP = f"sweep --model mine.py:build {DATA} --epochs 1 --min-epochs 1"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_npz("data.npz", (3, 8, 8))
    Path("mine.py").write_text(MODEL)

    def command(line, status=0):
        result, printed = main(shlex.split(line)), capsys.readouterr()
        assert result == status, printed.err
        return printed

    return command


def read(path="run/metrics.json"):
    return json.loads(Path(path).read_text())


def test_the_last_lines_sum_up_and_give_a_command_that_runs(run):
    score, saved, following = run(TRAIN).out.splitlines()[-3:]
    assert score.startswith(f"test accuracy {read()['test_accuracy']:.2%} on 30 samples (95%")
    assert f"({Path('run/model.h5').stat().st_size / 1000:.0f} kB); training took" in saved
    run(shlex.join(words_of(following.removeprefix("next: nplayers "))))
    assert read("evaluation/evaluation.json")["accuracy"] == read()["test_accuracy"]


def test_each_engine_is_named_and_resumes_exactly(run, each_engine):
    nl.kernels.set_engine("auto")
    train = f"train --model lenet {DATA} --image-size 16 --epochs 2 --engine {each_engine}"
    run(f"{train} --batch-size 16 --out straight")
    run(f"{train} --batch-size 16 --max-steps 4")
    run(f"{train} --resume")
    assert (read()["engine"], nl.kernels.get_engine()) == (each_engine, "auto")
    assert read()["test_loss"] == read("straight/metrics.json")["test_loss"]


@pytest.mark.parametrize(("first", "second"), [("c", "numpy"), ("numpy", "c")])
def test_a_checkpoint_from_one_engine_resumes_on_the_other(run, compiler, first, second):
    train = f"train --model lenet {DATA} --image-size 16 --epochs 2 --batch-size 16"
    run(f"{train} --engine {first} --out straight")
    run(f"{train} --engine {first} --max-steps 4")
    run(f"{train} --engine {second} --resume")
    assert read()["engine"] == second
    assert read()["test_loss"] == pytest.approx(read("straight/metrics.json")["test_loss"], 1e-3)


def test_the_c_engine_compiles_an_artifact(run, compiler, monkeypatch):
    run(f"{TRAIN} --engine numpy")
    compiled, compile_ = [], nl.Program.compile
    monkeypatch.setattr(nl.Program, "compile", lambda self: compiled.append(self) or compile_(self))
    np.save("a.npy", images(4, (3, 8, 8))[0])
    expected = run("predict run/model.h5 a.npy")
    assert run("predict run/model.h5 a.npy --engine c") == expected
    run(f"evaluate run/model.h5 {DATA} --engine c")
    assert read("evaluation/evaluation.json")["accuracy"] == read()["test_accuracy"]
    assert len(compiled) == 2


def test_an_engine_that_cannot_be_built_gets_one_line(run, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("NPLAYERS_CACHE", "empty")
    assert run(f"{TRAIN} --engine c", 1).err.count("\n") == 1
    run(TRAIN)
    assert read()["engine"] == "numpy"


def test_a_folder_in_use_is_refused_and_a_kill_frees_it(run):
    holder = "import sys, nplayers.training.run as e, nplayers.cli as c\n"
    holder += "e.prepare = lambda *_: (print(flush=True), input())\nc.main(sys.argv[1:])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, *TRAIN.split()], **pipes) as other:
        try:
            other.stdout.readline()
            for flags in ("", "--resume"):
                assert "run is in use by another run" in run(f"{TRAIN} {flags}", 1).err
        finally:
            other.kill()
    run(TRAIN)
    assert {path.name for path in Path("run").iterdir()} == {
        "checkpoint.h5",
        "metrics.json",
        "model.h5",
    }


def test_no_command_replaces_a_file_of_another_kind(run):
    run(TRAIN)
    np.save("a.npy", images(2, (3, 8, 8))[0])
    Path("labels.csv").write_text("filename,label\na.png,cat\n")
    for victim in ("run/checkpoint.h5", "data.npz", "mine.py", "labels.csv", "run/metrics.json"):
        before = Path(victim).read_bytes()
        assert "would overwrite" in run(f"predict run/model.h5 a.npy --out {victim}", 1).err
        assert Path(victim).read_bytes() == before
    for name in ["out.csv", "out.json", "out.txt"] * 2:
        run(f"predict run/model.h5 a.npy --out {name}")
    shutil.copy("run/checkpoint.h5", "run/model.h5")
    assert "model.h5 is a checkpoint" in run(f"{TRAIN} --resume", 1).err


def test_a_run_resumes_from_another_folder_but_not_on_other_samples(run, monkeypatch):
    run(TRAIN)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    resume = "train --resume --out ../run --model ../mine.py:build"
    run(f"{resume} --epochs 3")
    assert read("../run/metrics.json")["epochs"] == 3
    pixels, labels = images(60, (3, 8, 8), seed=5)
    np.savez("other.npz", x_train=pixels, y_train=labels, x_test=pixels[:3] // 2, y_test=labels[:3])
    assert "the data has changed" in run(f"{resume} --epochs 4 --data other.npz", 1).err


def test_a_picture_for_a_model_of_unscaled_pixels_is_read_on_their_scale(run):
    pixels, labels = images(60, (3, 8, 8))
    np.savez("data.npz", x=pixels.astype(np.int64), y=labels)
    run(f"{TRAIN} --normalize --lr 0.03")
    for index in range(3):
        save_picture(Path(f"pictures/{index}.png"), pixels[index])
    printed = run("predict run/model.h5 pictures")
    assert [line.split()[1] for line in printed.out.splitlines()] == ["0", "1", "2"]


def test_an_artifact_that_is_not_the_model_is_folded_again_by_layers(run, monkeypatch):
    def spoilt(graph, *others):
        return nl.runtime.Graph.of([graph, nl.runtime.ScaleShift(np.array([0.5]))])

    monkeypatch.setattr("nplayers.folding.pipeline.collapse", spoilt)
    assert 'the strategy "auto" was given up' in run(TRAIN).err
    x = images(5, (3, 8, 8))[0] / np.float32(255)
    expected = nl.load_checkpoint("run/checkpoint.h5")(x).numpy()
    np.testing.assert_allclose(nl.load("run/model.h5")(x), expected, atol=1e-5)
    assert read()["strategy"] == "layers"


def test_a_regression_from_arrays_to_values(run, rng):
    x = rng.standard_normal((200, 3))
    y = x @ [[300, 0], [-200, 0.01], [0, 0.02]] + [5000, 1]
    np.savez("data.npz", x=x, y=y)
    np.save("new.npy", x[:4])
    assert "test RMSE" in run(f"{TRAIN} --task regression --epochs 30 --lr 0.03").out
    assert (read()["test_rmse"] < 5, read()["test_accuracy"]) == (True, None)
    assert "| Target |" in run(f"evaluate run/model.h5 {DATA}").out
    assert read("evaluation/evaluation.json")["rmse"] == read()["test_rmse"]
    run("fold run/checkpoint.h5 again.h5 --model mine.py:build")
    rows = json.loads(run("predict again.h5 new.npy --format json").out)
    np.testing.assert_allclose([list(row["values"].values()) for row in rows], y[:4], 0.002)
    assert "%" not in run("predict again.h5 new.npy").out
    assert (
        "the loss for regression is mse or l1"
        in run(f"{TRAIN} --task regression --loss bce --out b", 1).err
    )


def test_a_checkpoint_whose_outputs_are_maps_folds_again(run, rng):
    x = rng.standard_normal((20, 2, 4, 4))
    np.savez("data.npz", x=x, y=2 * x)
    Path("maps.py").write_text("import nplayers as nl\nbuild = lambda: nl.Conv2d(2, 2, 1)")
    run(f"train --model maps.py:build {DATA} --task regression --epochs 1")
    run("fold run/checkpoint.h5 again.h5")
    np.testing.assert_allclose(nl.load("again.h5")(x), nl.load("run/model.h5")(x), atol=1e-6)


def test_several_labels_from_arrays_to_names(run, rng):
    x = rng.choice([-1.0, 1.0], (100, 3))
    np.savez("data.npz", x=x, y=x > 0)
    np.save("new.npy", [[1.0, -1, 1], [-1, -1, -1]])
    run(f"{TRAIN} --task multilabel --epochs 10 --lr 0.1 --class-weights balanced")
    assert read()["test_f1"] == read()["test_accuracy"] == 1
    assert "F1 100.00%" in run(f"evaluate run/model.h5 {DATA}").out
    assert run("predict run/model.h5 new.npy").out.endswith("(no label)\n")
    rows = csv.DictReader(run("predict run/model.h5 new.npy --format csv").out.splitlines())
    assert [set(row["labels"].split("; ")) for row in rows] == [{"0", "2"}, {""}]


def test_one_output_without_a_record_is_a_value_and_a_softmax_is_not_repeated(run):
    np.save("new.npy", [[2.5]])
    nl.fold(nl.Identity(), (1,)).save("value.h5")
    assert run("predict value.h5 new.npy").out == "new.npy[0]  value 2.5\n"
    np.save("new.npy", [[0.1, 0.9]])
    nl.Program([], (2,), report={"outputs": "probabilities"}).save("shares.h5")
    assert run("predict shares.h5 new.npy").out == "new.npy[0]  1 90.0%\n"


def test_unbalanced_classes_are_weighed_and_reported(run, rng):
    labels = (np.arange(400) % 10 == 0).astype(int)
    np.savez("data.npz", x=rng.standard_normal((400, 1)) + 1.5 * labels[:, None], y=labels)
    flags = "--epochs 6 --lr 0.05"
    assert "baseline 90.00% (the majority class)" in run(f"{TRAIN} {flags} --out plain").out
    run(f"{TRAIN} {flags} --class-weights balanced --label-smoothing 0.01 --clip-grad-norm 5")
    plain = read("plain/metrics.json")
    assert read()["test_balanced_accuracy"] > plain["test_balanced_accuracy"]
    assert "2 numbers" in run(f"{TRAIN} --class-weights 1,2,3 --out wrong", 1).err


def test_evaluate_writes_no_matrix_of_very_many_classes(run, rng):
    nl.fold(nl.Linear(2, 3000), (2,)).save("model.h5")
    np.savez("data.npz", x=rng.random((4, 2)), y=np.arange(4))
    run(f"evaluate model.h5 {DATA} --split all")
    assert read("evaluation/evaluation.json")["confusion"] is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_data_whose_name_is_not_utf8_is_scored(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "matplotlib")
    name = shutil.copy("data.npz", b"caf\xe9.npz".decode(errors="surrogateescape"))
    run(f"{TRAIN} --data {name}")
    assert "caf" in run(f"evaluate run/model.h5 {DATA} --data {name}").out


@pytest.mark.parametrize("flag", ["", "--unfreeze"])
def test_fine_tuning_resumes_without_the_weights_file(run, flag):
    weights = nl.models.build("resnet18").state_dict()
    pytest.importorskip("safetensors.numpy").save_file(weights, "weights.safetensors")
    train = f"train --model resnet18 {DATA} --image-size 32 --batch-size 8 {flag}"
    run(f"{train} --pretrained weights.safetensors --max-steps 2")
    Path("weights.safetensors").unlink()
    run("train --resume --max-steps 3")
    tuned = nl.load_checkpoint("run/checkpoint.h5").state_dict()
    for key in ("conv1.weight", "bn1.running_mean"):
        assert np.array_equal(tuned[key], weights[key]) == (not flag)
    assert tuned["fc.weight"].any()
    assert nl.load("run/model.h5").input_shape == (3, 32, 32)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model lenet --pretrained", "resnet18"),
        ("--model resnet18 --unfreeze", "add --pretrained"),
        ("--model resnet18 --pretrained --no-normalize", "normalization"),
    ],
)
def test_fine_tuning_that_cannot_be_is_refused(run, flags, message):
    assert message in run(f"train {DATA} {flags}", 1).err


def test_a_run_from_before_the_record_resumes(run):
    as_then = {"data_options": {"split_by": BY_POSITION}, "epochs": 1}
    run_experiment(Settings.from_recipe("mine.py:build", data="data.npz", **as_then), "run")
    tree = hdf5.read("run/checkpoint.h5", "checkpoint")
    del tree["settings"]["data_options"]["split_by"]
    for key in ("min_steps", "loss", "pretrained", "unfreeze", "reflect", "data_path"):
        del tree["settings"][key]
    del tree["state"]["trained_on"], tree["state"]["layers"], tree["state"]["plan"]["loss"]
    hdf5.write("run/checkpoint.h5", "checkpoint", tree)
    run("train --resume --model mine.py:build --epochs 2")
    assert read()["epochs"] == 2


@pytest.mark.parametrize("out", ["sw?b" if sys.platform != "win32" else "sw&b", "sw%20a", "é #1"])
def test_a_sweep_stays_in_its_folder_and_with_its_data(run, out):
    pytest.importorskip("optuna")
    before = set(Path().iterdir())
    run(f"{SWEEP} --trials 1 --out '{out}'")
    assert set(Path().iterdir()) - before - {Path("__pycache__")} == {Path(out)}
    assert Path(out, "study.db").stat().st_size
    shutil.copy("data.npz", "moved.npz")
    run(f"{SWEEP} --trials 1 --out '{out}' --data moved.npz")
    write_npz("data.npz", (3, 8, 8), count=63)
    assert "training data's fingerprint" in run(f"{SWEEP} --trials 1 --out '{out}'", 1).err


def test_a_sweep_of_a_regression_seeks_the_lowest_error(run, rng):
    pytest.importorskip("optuna")
    x = rng.standard_normal((60, 3))
    np.savez("data.npz", x=x, y=x.sum(1))
    best, command = run(f"{SWEEP} --task regression --trials 3").out.splitlines()[-2:]
    lowest = min(read(path)["validation_rmse"] for path in Path("sweep").glob("*/metrics.json"))
    assert f"RMSE {lowest:.4g}" in best
    run(shlex.join(words_of(command.removeprefix("nplayers "))))
    assert read("sweep/best/metrics.json")["validation_rmse"] == lowest


def test_a_run_that_took_floats_with_their_channels_last_resumes_so(run, rng, monkeypatch):
    np.savez("data.npz", x=rng.random((40, 8, 8, 3), np.float32), y=np.arange(40) % 2)
    with monkeypatch.context() as released:
        released.setattr("nplayers.datasets.arrays.channels_first", lambda samples: samples)
        run(f"{TRAIN} --out straight")
        run(f"{TRAIN} --max-steps 1")
    run(f"{TRAIN} --resume --max-steps 3")
    assert run(f"{TRAIN} --resume").err == ""
    assert nl.load("run/model.h5").input_shape == (8, 8, 3)
    assert read()["test_loss"] == read("straight/metrics.json")["test_loss"]


@pytest.mark.parametrize("option", ["betas=3", "eps=abc", "params=1", "lr=1"])
def test_a_bad_option_of_the_optimiser_gets_one_line(run, option):
    (line,) = run(f"{TRAIN} --optimizer-option {option}", 1).err.splitlines()
    assert option.partition("=")[0] in line


def test_evaluate_takes_the_kind_of_data_from_the_model(run):
    run(TRAIN)
    run("evaluate run/model.h5 --data data.npz")
    assert read("evaluation/evaluation.json")["accuracy"] == read()["test_accuracy"]
