"""The preset `cnn-audio`."""

import json

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device
from nplayers.cli import main
from nplayers.models import build
from tests.support.checks import assert_close
from tests.support.replaying import replayed
from tests.support.sounds import write_tones


def layer_of(model, kind):
    (layer,) = (each for each in model.modules() if type(each) is kind)
    return layer


@pytest.mark.parametrize("rate", [1000, 8000, 11025, 16000, 22050, 44100, 48000, 96000])
@pytest.mark.parametrize("seconds", [0.2, 1, 30])
def test_any_usual_rate_and_duration_has_a_small_network(rate, seconds):
    shape = (1, int(rate * seconds))
    model = build("cnn-audio", 10, shape, sample_rate=rate)
    assert 0.02 < layer_of(model, nl.LogMel).n_fft / rate < 0.13
    features, *rest = nl.layers.lower(model, shape)
    cost = nl.runtime.Graph.of(rest).total_multiply_adds(features.output_shape(shape))
    assert cost < (6e6 if seconds <= 1 else 16e6)  # Only the first convolution reads every frame.


def test_it_trains_and_folds_on_each_device(rng, device):
    x = rng.uniform(-1, 1, (6, 2, 900)).astype(np.float32)
    model = build("cnn-audio", 2, x.shape[1:], sample_rate=8000, width=4).to(device)
    nl.fit(model, (x, np.arange(6) % 2), epochs=1, progress=False)
    assert_close(nl.fold(model, x.shape[1:])(x), model(to_device(x, device)).data, 1e-4)


def test_a_step_is_replayed_in_c_alone(compiler):
    shape = (1, 900)
    assert replayed(lambda: build("cnn-audio", 3, shape, sample_rate=8000, width=4), shape) == []


def test_a_microphones_offset_changes_nothing(rng):
    model, x = build("cnn-audio", 3, (1, 2000)).eval(), rng.uniform(-0.01, 0.01, (2, 1, 2000))
    assert_close(model(x + 0.05).data, model(x).data, 1e-4)


def test_the_command_tells_near_pitches_apart_at_the_datas_rate(tmp_path):
    data = write_tones(tmp_path / "tones", {"a": 880, "b": 988, "c": 1109}, 11025, count=25)
    arguments = ["train", "--data", str(data), "--out", str(tmp_path / "run"), "--epochs", "200"]
    assert main([*arguments, "--max-steps", "10"]) == main([*arguments, "--resume"]) == 0
    metrics = json.loads((tmp_path / "run" / "metrics.json").read_text())
    assert (metrics["model"], metrics["test_accuracy"]) == ("cnn-audio", 1)
    assert nl.load(tmp_path / "run" / "model.h5").stages[0].sample_rate == 11025


def test_a_regression_keeps_pitch_and_level(tmp_path):
    data = write_tones(tmp_path / "tones", {"all": 500}, count=20)
    rows = "".join(f"all/{number}.wav,{number / 7}\n" for number in range(20))
    (data / "labels.csv").write_text(f"file,speed\n{rows}")
    options = ["--task", "regression", "--epochs", "1", "--option", "tone=0.5"]
    assert main(["train", "--data", str(data), "--out", str(tmp_path / "run"), *options]) == 0
    limits = layer_of(nl.load_checkpoint(tmp_path / "run" / "checkpoint.h5"), nl.SoundAugmentation)
    assert (limits.speed, limits.volume, limits.tone, limits.shift) == (0, 0, 0.5, 0.1)


def test_your_own_model_is_told_the_rate(tmp_path, capsys):
    (tmp_path / "net.py").write_text(
        "import nplayers as nl\n"
        "def build(num_classes, sample_rate):\n"
        "    return nl.Sequential(nl.LogMel(sample_rate, n_mels=8), nl.AdaptiveAvgPool2d((8, 1)),\n"
        "        nl.Flatten(), nl.Linear(8, num_classes))\n"
    )
    data = write_tones(tmp_path / "tones", {"low": 300, "high": 900}, 4000)
    arguments = ["train", "--data", str(data), "--epochs", "1", "--out"]
    assert main([*arguments, str(tmp_path / "run"), "--model", f"{tmp_path}/net.py:build"]) == 0
    assert nl.load(tmp_path / "run" / "model.h5").stages[0].sample_rate == 4000
    assert main([*arguments, str(tmp_path / "other"), "--option", "sample_rate=8000"])
    assert "sample_rate comes from the data" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(1, 100), (3, 32, 32), (8000,)])
def test_other_samples_are_refused(shape):
    with pytest.raises(ValueError, match=r"takes sounds \(channels, steps\), of 512 steps or more"):
        build("cnn-audio", 2, shape)
