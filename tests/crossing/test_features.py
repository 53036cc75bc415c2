"""Int8, replay, groups, anomalies, sound and recurrent layers: resumed, swept, on a GPU, attacked.

The fixture `run` is the reference: one unbroken process on the tape, in NumPy. Where another way
gives its files byte for byte, every export is the same too.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers import robustness
from nplayers.training.network import load_model
from nplayers.web.description import describe
from tests.support.browser import in_node, need_wasm
from tests.support.crossing import (
    ARTIFACTS,
    CLASSIFIERS,
    DETECTORS,
    FEATURES,
    assert_same_answers,
    assert_same_course,
    flag,
    floats,
    held_out,
    read,
)


def assert_same_files(folder, run, command):
    command(f"quantize {folder}/model.h5 {folder}/small.h5")
    for file in "model.h5", "small.h5":
        assert Path(folder, file).read_bytes() == (run / file).read_bytes(), file


@pytest.mark.parametrize("name", ["sound", "gru"])
def test_a_resumed_run_gives_the_same_float_and_int8_files(name, run, command):
    command(f"train {FEATURES[name]} --engine numpy --max-steps 3")
    command(f"train {flag(name, '--model')} --engine numpy --resume")
    assert_same_files("run", run, command)


@pytest.mark.parametrize("name", ["sound", "lstm"])
def test_a_replayed_sweep_follows_the_tape_and_its_command_keeps_the_split(
    name, run, command, compiler
):
    pytest.importorskip("optuna")
    search = "--epochs 2 --min-epochs 2 --batch-sizes 6 --optimizers sgd --lr-range 0.01 0.01"
    printed = command(f"sweep {CLASSIFIERS[name]} {search} --trials 1 --engine c --replay")
    command(printed.out.splitlines()[-1].removeprefix("nplayers "))
    assert_same_course("sweep/best", run)
    # A user's layers are checked on the tape for the first steps after each report to the study.
    replaying = "best" if "own.py" in CLASSIFIERS[name] else "trial-000"
    assert read(f"sweep/{replaying}/metrics.json")["replayed_steps"]
    command("quantize sweep/best/model.h5 sweep/best/small.h5")
    assert_same_files("sweep/trial-000", Path("sweep/best"), command)


@pytest.mark.parametrize("name", ["sound"])
def test_a_run_from_the_cpu_is_finished_on_a_gpu(name, run, command, mock_gpu):
    steps = len(read(run / "metrics.json")["step_losses"])
    command(f"train {FEATURES[name]} --engine numpy --max-steps {steps - 2}")
    command(f"train {flag(name, '--model')} --device cuda --resume")
    assert read("run/metrics.json")["device"] == "cuda"
    assert_same_course("run", run)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", ["sound detector"])
def test_a_gpu_and_replay_do_not_change_a_detector(name, run, command, mock_gpu):
    printed = command(f"train {FEATURES[name]} --device cuda --replay")
    assert "not by gradient descent, so it has no use for --replay" in printed.err
    assert_same_files("run", run, command)


@pytest.mark.parametrize(("name", "file"), ARTIFACTS)
def test_an_artifact_on_a_gpu_answers_and_exports_alike(name, file, run, mock_gpu, tmp_path):
    host, gpu = (nl.load(run / file, device) for device in ("cpu", "cuda"))
    test = held_out(run).subset(slice(8))
    assert_same_answers(gpu.predict(test.images), host.predict(test.images))
    assert nl.evaluate(gpu, test).metrics == pytest.approx(
        nl.evaluate(host, test).metrics, nan_ok=True
    )
    assert describe(gpu) == describe(host)
    sources = []
    for program in host, gpu:
        nl.export.to_c(program, tmp_path / "net.c")
        sources.append((tmp_path / "net.c").read_text())
    assert sources[0] == sources[1]


@pytest.mark.parametrize("name", ["table", "lstm", "sound detector"])
def test_the_int8_file_is_scored_on_the_group_that_its_run_held_out(name, run, command):
    """Even from the folder above the run's, where the manual's commands put it."""
    shutil.copytree(run, "run")
    shutil.move("run/small.h5", "small.h5")
    assert "default fifth" not in command(f"evaluate small.h5 {flag(name, '--data')}").err
    test, report = held_out(run), read("evaluation/evaluation.json")
    normal = np.isin(np.array(test.classes)[test.labels], nl.load("small.h5").trained_on.normal)
    assert len(set(test.groups[normal if name in DETECTORS else ...])) == 1
    scores = nl.evaluate(nl.load("small.h5"), test)
    key = "auc" if name in DETECTORS else "loss"
    assert (report["samples"], report[key]) == (len(test), pytest.approx(getattr(scores, key)))


@pytest.mark.parametrize("name", ["lstm"])
def test_an_attack_follows_the_slope_through_a_recurrent_layer(name, run, files):
    model = load_model(run / "checkpoint.h5", f"{files}/own.py:lstm").to(dtype=np.float64)
    test = held_out(run)
    x, label = test.images[:1] / 255, test.labels[0]
    nudges = 1e-5 * np.eye(x.size).reshape(-1, *x.shape[1:])
    program = nl.fold(model, x.shape[1:])
    up, down = (program(x + sign * nudges) for sign in (1, -1))
    losses = [np.log(np.exp(logits).sum(axis=1)) - logits[:, label] for logits in (up, down)]
    wanted = (x + 0.1 * np.sign(losses[0] - losses[1]).reshape(x.shape)).clip(0, 1)
    np.testing.assert_allclose(robustness.fgsm(model, x, [label], 0.1), wanted, atol=1e-12)


@pytest.mark.parametrize("name", ["lstm"])
def test_int8_is_attacked_by_transfer_and_fooled_alike_in_javascript(
    name, run, files, command, device, tmp_path
):
    shutil.copytree(run, "run")
    shutil.move("run/small.h5", "small.h5")
    line = "attack small.h5 --data data/scans --model data/own.py:lstm"
    assert "has no gradients" in command(line, 1).err
    command(f"{line} --source run/checkpoint.h5 --epsilons 0 0.3 --attacks fgsm --device {device}")
    (curve,) = read("attack/attack.json")["curves"]
    model, small = load_model(run / "checkpoint.h5", f"{files}/own.py:lstm"), nl.load("small.h5")
    test = held_out(run)
    fooling = robustness.fgsm(model, test.images, test.labels, 0.3)
    right = [small(x).argmax(axis=1) == test.labels for x in (floats(test.images), fooling)]
    assert curve["accuracy"] == [each.mean() for each in right]
    assert right[1].mean() < right[0].mean()
    if device == "cpu":
        need_wasm()
        command("export small.h5 small.mjs")
        calls = "given.map((x) => [...model.run(Float32Array.from(x))])"
        found = in_node(tmp_path / "small.mjs", calls, fooling.reshape(len(test), -1).tolist())
        np.testing.assert_allclose(found, small(fooling), atol=1e-2 * np.abs(found).max())


@pytest.mark.parametrize(
    ("name", "attacks", "corruptions"),
    [
        ("table", "takes categories", "for uint8 images"),
        ("sound", "takes sound, which goes from -1 to 1", "for uint8 images"),
        ("gru", "floats in 0 to 1, not 98", "for uint8 images"),
        ("log detector", *["on a classifier, and the task is anomaly"] * 2),
    ],
)
def test_what_is_no_classifier_of_images_is_not_attacked(name, attacks, corruptions, run, command):
    shutil.copytree(run, "run")
    data = flag(name, "--data")
    assert attacks in command(f"attack run/checkpoint.h5 {data} {flag(name, '--model')}", 1).err
    assert corruptions in command(f"robustness run/small.h5 {data}", 1).err


def test_missing_values_are_not_attacked():
    with pytest.raises(ValueError, match="missing values"):
        robustness.fgsm(nl.Linear(2, 2), np.float32([[0.5, np.nan]]), [0], 0.1)
