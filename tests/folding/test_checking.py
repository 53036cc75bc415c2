"""A fold compares itself with its model, and takes a safer form where they differ."""

import copy
import dataclasses
from pathlib import Path

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact import Program
from nplayers.cli import main
from nplayers.folding import FoldError, check_fold
from nplayers.runtime import Dense, ScaleShift
from tests.support.checks import assert_close
from tests.support.random_layers import seeded

STEPS = 128


def humming(**options):
    """A block whose first filter removes a tone 10,000 times the signal, and such signals."""
    rng, pitch = seeded(0), 0.7
    layers = [nl.Conv1d(1, 16, 3, bias=False), nl.ReSPro()]
    layers[0].weight.data[...] = layers[0].weight.data[..., :1] * [1, -2 * np.cos(pitch), 1]
    for _ in range(3):
        layers += [nl.Conv1d(16, 16, 3, padding=1, bias=False), nl.ReSPro(0.2)]
    model = nl.Sequential(*layers, nl.Rescale(), nl.Flatten(), nl.Linear(16 * (STEPS - 2), 2))
    tone = 1e4 * np.sin(pitch * np.arange(STEPS) + rng.uniform(0, 7, (32, 1, 1)))
    x = (tone + rng.standard_normal(tone.shape)).astype(np.float32)
    nl.fit(model, (x, np.arange(32) % 2), epochs=1, lr=1e-12, **options)
    return model.eval(), x


@pytest.mark.parametrize("strategy", ["auto", "collapse"])
def test_a_block_that_is_blind_to_a_tone_runs_as_layers(strategy):
    model, x = humming()
    expected = model(x).numpy()
    unchecked = nl.fold(model, (1, STEPS), strategy=strategy, check=False)
    assert np.abs(unchecked(x) - expected).max() > 0.05 * np.abs(expected).max()
    for check in (True, x):
        program = nl.fold(model, (1, STEPS), strategy=strategy, check=check)
        assert_close(program(x), expected, 5e-3)
        assert program.report["strategy"] == "layers" and strategy in program.report["fallback"]
        assert program.report["checked_on"] == "real samples"
        assert "blocks collapsed" not in program.report["rules"]


def test_without_samples_only_inputs_that_large_keep_a_block_from_collapsing():
    model, x = humming()
    model.sample_inputs = None
    program = nl.fold(model, (1, STEPS))
    assert_close(program(x), model(x).numpy(), 5e-3)
    assert program.report["checked_on"] == "synthetic samples"
    model.trained_on = dataclasses.replace(model.trained_on, low=0.0, high=1.0)
    assert nl.fold(model, (1, STEPS)).stages[0].kind == "collapsed"


def test_the_command_folds_a_checkpoint_safely_without_its_data(tmp_path):
    model, x = humming(checkpoint=tmp_path / "checkpoint.h5")
    assert main(["fold", str(tmp_path / "checkpoint.h5"), str(tmp_path / "model.h5")]) == 0
    assert_close(nl.load(tmp_path / "model.h5")(x), model(x).numpy(), 5e-3)


class Difference(nl.Module):
    """Exact for two close readings, which a merged factor would round before they cancel."""

    def forward(self, x):
        return (x @ np.float32([[1], [-1]])) / 0.3


def test_the_last_resort_merges_nothing(rng):
    model, x = Difference(), (1e6 + rng.standard_normal((8, 2))).astype(np.float32)
    model.sample_inputs = x
    program = nl.fold(model, (2,))
    assert_close(program(x), (x[:, :1].astype(float) - x[:, 1:]) / 0.3, 1e-6)
    assert (program.report["strategy"], program.report["rules"]) == ("unmerged", {})


def test_a_forward_that_tracing_misreads_is_refused():
    class TwoFaced(nl.Module):
        def forward(self, x):
            return x * (1.0 if x.symbolic else 2.0)

    with pytest.raises(FoldError, match="even with no layer merged"):
        nl.fold(TwoFaced(), (3,))
    assert nl.fold(TwoFaced(), (3,), check=False).report["checked_on"] is None


@pytest.mark.parametrize(("least", "checked"), [(0, True), (5, True), (1e9, False)])
def test_a_model_that_gives_nan_on_noise_folds(least, checked):
    class Logarithm(nl.Module):
        def forward(self, x):
            return (x - least).log()

    program, x = nl.fold(Logarithm(), (3,)), np.full((1, 3), 2 * least + 1, np.float32)
    assert_close(program(x), np.log(x - least), 1e-6)
    assert bool(program.report["checked_on"]) == checked


def test_kept_samples_may_be_pixels_and_are_passed_over_if_they_do_not_fit(rng):
    model = nl.Conv1d(1, 2, 3)
    model.sample_inputs = rng.integers(256, size=(4, 1, 8), dtype=np.uint8)
    assert nl.fold(nl.Sequential(model, nl.ReLU()), (1, 8)).report["checked_on"] == "real samples"
    assert nl.fold(model, (1, 9)).report["checked_on"] == "synthetic samples"


@pytest.mark.parametrize("hidden", [-1e9, -np.inf])
def test_a_masked_output_does_not_hide_an_error_in_the_others(hidden, rng):
    class Masked(nl.Module):
        def forward(self, x):
            return x + np.float32([0, hidden, hidden])

    x = rng.standard_normal((4, 3), np.float32)
    check_fold(right := nl.fold(Masked(), (3,)), Masked(), x)
    with pytest.raises(FoldError):
        check_fold(Program([ScaleShift(np.array([1.1])), *right.stages], (3,)), Masked(), x)


def test_the_check_leaves_no_trace_in_the_model():
    class Keeping(nl.Module):
        def forward(self, x):
            self.features = x * 2
            return self.features

    nl.fold(model := Keeping(), (3,))
    assert not hasattr(copy.deepcopy(model), "features")


WRONG_LOWER = """
import nplayers as nl

class Doubled(nl.Module):
    def forward(self, x):
        return 2 * x

    def lower(self, input_shape):
        return []

def build():
    return nl.Sequential(nl.Flatten(), nl.Linear(6, 2), Doubled())
"""


def test_train_refuses_a_wrong_lower_before_it_trains(rng, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("wrong.py").write_text(WRONG_LOWER)
    np.savez("data.npz", x=rng.random((40, 6), np.float32), y=np.arange(40) % 2)
    command = "train --model wrong.py:build --dataset npz --data data.npz --epochs 1 --out run"
    assert main(command.split()) != 0
    assert "contradicts its forward" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/*.h5"))


def test_train_takes_one_score_for_two_classes(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("one.py").write_text("import nplayers as nl\nbuild = lambda: nl.Linear(6, 1)")
    x = rng.standard_normal((200, 6), np.float32)
    np.savez("data.npz", x=x, y=(x[:, 0] > 0).astype(int))
    command = "train --model one.py:build --data data.npz --epochs 9 --lr 0.1 --out run"
    assert main(command.split()) == 0
    assert ((nl.load("run/model.h5")(x)[:, 0] > 0) == (x[:, 0] > 0)).mean() > 0.9


class Clock(nl.Module):
    def __init__(self, function):
        self.function, self.unit = function, nl.Parameter(np.ones(1))

    def forward(self, x):
        return self.function(x) * self.unit


EXPORTS = {
    "c": lambda program, folder: nl.export.to_c(program, folder / "net.c"),
    "onnx": lambda program, folder: nl.export.to_onnx(program, folder / "net.onnx"),
    "compile": lambda program, folder: program.compile(),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_float64_is_refused_where_float32_would_lose_it(export, tmp_path):
    times = 1_700_000_060 + np.arange(8.0).reshape(4, 2)
    for function, check in [
        (lambda x: x - 1_700_000_050, True),
        (lambda x: x - 1_700_000_050, times),
        (lambda x: (x - 47.375) * 1e6, False),
        (lambda x: x[:, :1] - x[:, 1:], times),
    ]:
        nl.fold(Clock(function).to(dtype=np.float64), (2,), check=check).save(tmp_path / "m.h5")
        with pytest.raises(ValueError, match=r"float64.*model\.to\(dtype='float32'\)"):
            EXPORTS[export](nl.load(tmp_path / "m.h5"), tmp_path)
    assert not list(tmp_path.glob("net.*"))


def test_float64_is_exported_where_samples_show_no_loss(rng, tmp_path):
    prices = Clock(lambda x: x * 5e4 + 2e5).to(dtype=np.float64)
    EXPORTS["c"](nl.fold(prices, (2,), check=rng.standard_normal((4, 2))), tmp_path)
    EXPORTS["c"](Program([Dense(rng.standard_normal((3, 4)))], (4,), np.float64), tmp_path)
