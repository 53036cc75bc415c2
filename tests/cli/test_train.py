"""`nplayers train`, from the flags to the files."""

import json
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from nplayers.artifact import load
from nplayers.cli import main
from nplayers.models import PRESETS
from nplayers.training import load_checkpoint, read_checkpoint
from nplayers.training.network import load_model
from tests.support.tiny import assert_same_state, images, write_npz

ROOT = Path(__file__).resolve().parents[2]
OWN_MODELS = """
from nplayers import layers

class Double(layers.Module):
    def forward(self, x):
        return x * 2

class Peeking(layers.Module):
    def forward(self, x):
        return x / float(x.numpy().max())

class Named(layers.ReLU):
    pass

class Misdescribed(Double):
    def lower(self, input_shape):
        return []

def misdescribed():
    return layers.Sequential(build(3, (3, 16, 16)), Misdescribed())

def build(num_classes, input_shape, hidden=4):
    inputs = input_shape[0] * input_shape[1] * input_shape[2]
    first, last = layers.Linear(inputs, hidden), layers.Linear(hidden, num_classes)
    return layers.Sequential(layers.Flatten(), first, Named(), last)

def unfoldable():
    return layers.Sequential(build(3, (3, 16, 16)), Peeking())

def too_wide():
    return build(5, (3, 16, 16))

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NPLAYERS_OFFLINE", "1")
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_npz("data.npz")
    Path("mine.py").write_text(OWN_MODELS)


def command(flags):
    return f"train --model lenet-cl --data data.npz --batch-size 16 --epochs 2 {flags}".split()


def train(flags="", out="run"):
    assert main(command(f"--out {out} {flags}")) == 0
    return json.loads(Path(out, "metrics.json").read_text())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_run_writes_an_artifact_that_has_the_reported_accuracy(device, no_matplotlib):
    metrics = train(f"--device {device} --epochs 4 --threads 1")
    pixels, labels = images(30, (3, 16, 16), seed=1)
    program = load("run/model.h5")
    assert metrics["test_accuracy"] == np.mean(program(pixels).argmax(1) == labels) > 0.6
    assert (program.input_shape, program.classes) == ((3, 16, 16), ["0", "1", "2"])
    assert sorted(contents("run")) == ["checkpoint.h5", "metrics.json", "model.h5"]
    weights = load_checkpoint("run/checkpoint.h5").parameters()
    assert metrics["parameters"] == sum(weight.data.size for weight in weights)
    expected = {"ranks": 1, "threads": 1, "device": device, "train_samples": 48, "steps": 12}
    assert {key: metrics[key] for key in expected} == expected
    assert metrics["training_seconds"] > 0
    assert metrics["settings"]["lr"] == PRESETS["lenet-cl"].recipe.lr


def test_max_steps_logs_by_step_and_draws_curves(capsys):
    pytest.importorskip("matplotlib")
    metrics = train("--max-steps 2")
    assert (len(metrics["step_losses"]), metrics["epochs"]) == (2, 0)
    assert f"step 2  loss {np.mean(metrics['step_losses']):.3f}"[:-1] in capsys.readouterr().out
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")
    assert main(["train", "--resume"]) == 0
    assert len(json.loads(Path("run/metrics.json").read_text())["step_losses"]) == 6


def test_resume_takes_its_settings_from_the_checkpoint(no_matplotlib):
    flags = "--model lenet --schedule plateau --lr 0.004 --crop 1 --flip --seed 3"
    straight = train(f"{flags} --epochs 4", "straight")
    train(flags)
    assert main(["train", "--resume", "--epochs", "4"]) == 0
    assert json.loads(Path("run/metrics.json").read_text())["test_loss"] == straight["test_loss"]
    assert_same_state(*(load_checkpoint(f"{out}/checkpoint.h5") for out in ("run", "straight")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "already holds a run"),
        ("--resume --lr 0.5", "lr was"),
        ("--resume --model lenet", "model was lenet-cl, not lenet"),
    ],
)
def test_a_run_is_not_overwritten(flags, message, capsys, no_matplotlib):
    train()
    before = contents("run")
    assert main(command(flags)) == 1
    assert message in capsys.readouterr().err
    assert contents("run") == before


def test_validating_on_the_test_set_is_labelled(capsys, no_matplotlib):
    metrics = train("--validation test --patience 1 --no-normalize")
    assert (metrics["train_samples"], metrics["validated_on_test"]) == (60, True)
    assert metrics["test_loss"] == pytest.approx(metrics["validation_loss"], rel=1e-3)
    assert "optimistic" in capsys.readouterr().out


def test_a_run_needs_neither_validation_nor_test_set(no_matplotlib):
    pixels, labels = images(30, (3, 16, 16))
    np.savez("data.npz", x_train=pixels, y_train=labels, x_val=pixels[:6], y_val=labels[:6])
    metrics = train()
    assert (metrics["validation_samples"], metrics["test_accuracy"]) == (6, None)
    assert train("--validation 0", "other")["validation_accuracy"] is None


def test_lenet_masked_ends_with_a_fifth_of_its_weights(no_matplotlib):
    train("--model lenet-masked --epochs 1")
    weights = read_checkpoint("run/checkpoint.h5").weights
    shares = [np.mean(array != 0) for key, array in weights.items() if key.endswith("weight")]
    assert shares == pytest.approx([0.2] * 5, abs=0.002)


@pytest.mark.parametrize("flags", ["", "--normalize"])
def test_a_model_of_ones_own(flags, capsys, no_matplotlib):
    metrics = train(f"--model mine.py:build --option hidden=6 {flags}")
    assert metrics["parameters"] == 769 * 6 + 7 * 3
    assert "warning" not in capsys.readouterr().err
    inputs = images(5, (3, 16, 16))[0] / np.float32(255)
    model = load_model("run/checkpoint.h5", "mine.py:build")
    np.testing.assert_allclose(model(inputs).numpy(), load("run/model.h5")(inputs), atol=1e-4)
    assert main(["train", "--resume"]) == 1
    assert "name it again" in capsys.readouterr().err
    assert main(["train", "--resume", "--model", "mine.py:build", "--epochs", "3"]) == 0
    assert main(["fold", "run/checkpoint.h5", "again.h5"]) == 1
    assert "--model FILE.py:FUNCTION" in capsys.readouterr().err


@pytest.mark.filterwarnings("default")
def test_a_lower_that_contradicts_forward_is_refused_before_training(capsys):
    assert main(command("--model mine.py:misdescribed")) == 1
    assert not Path("run").exists()
    assert "lower() of your own" in capsys.readouterr().err


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"nplayers {version('nplayers')}\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--bogus", "unrecognized arguments"),
        ("--epochs 0", "1 or more"),
        ("--lr -1", "lr must"),
        ("--lr 1e30 --optimizer sgd --model lenet --batch-size 4", "at step"),
        ("--seed -1", "seed"),
        ("--crop 99", "crop"),
        ("--validation most", "a count, a fraction"),
        ("--validation -3", "cannot hold out"),
        ("--validation 0 --patience 2", "validation set"),
        ("--option depth", "KEY=VALUE"),
        ("--option colour=red", "colour"),
        ("--option num_classes=4", "comes from the data"),
        ("--model resnet", "unknown model 'resnet'"),
        ("--model absent.py:build", "no Python file absent.py"),
        ("--model mine.py:absent", "no function named 'absent'"),
        ("--model mine.py:nothing", "must return a Module"),
        ("--model mine.py:unfoldable", "Peeking"),
        ("--model mine.py:too_wide", "has 3 classes"),
        ("--model mine.py:build --option depth=2", "depth"),
        ("--image-size 6", "--image-size"),
        ("--data absent.npz", "absent.npz"),
        ("--out data.npz", "needs a folder"),
        ("--device cuda", "pip install"),
    ],
)
def test_a_mistake_gets_one_line(flags, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert main(command(flags)) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("nplayers: error: ")
    assert message in line
    assert not list(Path().glob("run/*"))


def test_a_full_gpu_gets_one_line_with_the_fix(mock_gpu, capsys, monkeypatch):
    def exhaust(*arguments, **options):
        raise sys.modules["cupy"].cuda.memory.OutOfMemoryError(1 << 40, 0)

    monkeypatch.setattr("nplayers.training.optimizers.Update.step", exhaust)
    assert main(command("--device cuda")) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "GPU's memory is full: use a smaller --batch-size" in line


def test_help_lists_every_command(capsys):
    assert main(["--help"]) == 0
    listed = capsys.readouterr().out
    for name in ("train", "sweep", "predict", "evaluate", "fold", "inspect", "export", "attack"):
        assert f"\n    {name}" in listed
        assert main([name, "--help"]) == 0
        usage, rest = capsys.readouterr().out.split("\n", 1)
        assert usage.endswith("[options]")
        assert f"\n  nplayers {name} " in rest


def test_help_has_the_common_flags_first(capsys):
    assert main(["train", "--help"]) == 0
    first = capsys.readouterr().out.partition("\noptions:\n")[2].partition("\n\n")[0]
    flags = {line.split()[0] for line in first.splitlines() if line.startswith("  --")}
    assert {"--data", "--out", "--target", "--model"} <= flags
    assert len(flags) <= 10


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_stopped_process_resumes_exactly(name, no_matplotlib):
    flags = "--model lenet --schedule constant"
    script = [sys.executable, ROOT / "scripts/train_cifar.py"]
    with subprocess.Popen(
        [*script, *command(f"{flags} --epochs 100000 --quiet")[1:]],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while process.poll() is None and not Path("run/checkpoint.h5").exists():
            time.sleep(0.01)
        time.sleep(0.05)
        process.send_signal(getattr(signal, name))
        try:
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    if name == "SIGINT":
        assert (process.returncode, errors.count("\n"), "--resume" in errors) == (130, 1, True)
    epochs = len(read_checkpoint("run/checkpoint.h5").state["history"]["epochs"]) + 1
    resumed = train(f"{flags} --epochs {epochs} --resume")
    assert resumed["step_losses"] == train(f"{flags} --epochs {epochs}", "straight")["step_losses"]
