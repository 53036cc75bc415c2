"""A fold is as accurate as its model in float32, whatever the offset and scale of the inputs."""

import copy
import math

import numpy as np
import pytest

import nplayers as nl
from nplayers.artifact import Program
from nplayers.folding import FoldError, LoweringError, check_fold
from nplayers.runtime import Clip, Rectifier, ScaleShift
from tests.support import random_layers
from tests.support.checks import assert_close, assert_matches_pytorch
from tests.support.onnx_runtime import in_onnx_runtime
from tests.support.random_layers import seeded

SHAPE = (3, 24)
# The offset and the deviation. Each pair leaves the signal at least four of float32's bits.
DATA = [(0, 1e-6), (0, 1e6), (1, 1e-3), (1e-2, 1e-6), (300, 1), (1e5, 1), (-1e6, 1), (1e6, 1e3)]


def conv(channels, out=4, **options):
    return nl.Conv1d(channels, out, 3, **options)


def norm(channels):
    return nl.BatchNorm(channels, eps=1e-20, momentum=None)


def differences():
    """Filters that sum to 0, so that they remove an offset with no bias."""
    layer = conv(3, bias=False)
    layer.weight.data[...] = layer.weight.data[..., :1] * np.float32([1, -2, 1])
    return layer


FRONTS = {
    "norm first": lambda alpha: [norm(3), conv(3, padding=1)],
    "norm second": lambda alpha: [conv(3), norm(4)],
    "norm after a ReSPro": lambda alpha: [conv(3), nl.ReSPro(alpha), norm(4)],
    "norm after fewer channels": lambda alpha: [nl.Conv1d(3, 1, 1), norm(1), conv(1)],
    "norm after a dense layer": lambda alpha: [nl.Linear(24, 12), norm(3), conv(3)],
    "differences": lambda alpha: [differences()],
    "plain": lambda alpha: [conv(3)],
}


def calibrated(layers, shape, offset, deviation, rng):
    """A model with a head whose statistics are those of the data, and more of that data."""
    block = nl.Sequential(*layers, nl.Rescale(), nl.Flatten())
    model = nl.Sequential(block, nl.Linear(math.prod(block.output_shape(shape)), 3, bias=False))
    levels = offset * rng.uniform(0.5, 1, (shape[0], *(1,) * (len(shape) - 1)))
    x = (levels + deviation * rng.standard_normal((48, *shape))).astype(np.float32)
    model(x[:32])
    return model.eval(), x[32:]


def assert_as_accurate(outputs, model, x):
    exact = copy.deepcopy(model).to(dtype=np.float64)(x.astype(np.float64)).numpy()
    own_error = np.abs(model(x).numpy() - exact).max() / np.abs(exact).max()
    assert_close(outputs, exact, 3e-4 + 5 * own_error)


def deep(front, alpha):
    tail = [nl.ReSPro(alpha), conv(4), nl.ReSPro(alpha), conv(4), nl.ReSPro(alpha)]
    return [*FRONTS[front](alpha), *tail]


@pytest.mark.parametrize("alpha", [None, 1.0])
@pytest.mark.parametrize("front", FRONTS)
def test_any_offset_and_scale(front, alpha):
    rng = seeded(0)
    for offset, deviation in DATA:
        model, x = calibrated(deep(front, alpha), SHAPE, offset, deviation, rng)
        for strategy in ("collapse", "auto"):
            assert_as_accurate(nl.fold(model, SHAPE, strategy=strategy, check=x)(x), model, x)


@pytest.mark.parametrize("seed", range(24))
def test_random_block_behind_a_batch_norm(seed):
    rng = seeded(seed)
    shape = random_layers.sample_shape(rng, seed % 3)
    before = random_layers.linear_layer(rng, shape) if seed % 2 else nl.Identity()
    between = before.output_shape(shape)
    layers = [before, norm(between[0]), *random_layers.block(rng, between, 4), nl.ReSPro()]
    model, x = calibrated(layers, shape, *DATA[seed % len(DATA)], rng)
    assert_as_accurate(nl.fold(model, shape, strategy="collapse")(x), model, x)


@pytest.mark.parametrize("front", FRONTS)
def test_in_a_file_on_any_device_and_in_onnx(front, device, tmp_path):
    rng = seeded(0)
    model, x = calibrated(deep(front, 1.0), SHAPE, 1e5, 1, rng)
    program = nl.fold(model, SHAPE, strategy="collapse")
    program.save(tmp_path / "model.h5")
    assert_as_accurate(nl.load(tmp_path / "model.h5", device)(x), model, x)
    assert_as_accurate(in_onnx_runtime(program, x, tmp_path), model, x)


@pytest.mark.parametrize("front", ["norm first", "norm second"])
def test_only_a_shift_stays_in_front_and_only_for_a_large_offset(front):
    def folded(offset):
        rng = seeded(0)
        model, _ = calibrated(deep(front, 1.0), SHAPE, offset, 1, rng)
        return nl.fold(model, SHAPE, strategy="collapse").stages

    assert [stage.kind for stage in folded(0.5)] == ["collapsed"]
    (stage,) = folded(1e5)
    assert [each.kind for each in stage.front.inner()] == ["scale_shift"]


@pytest.mark.parametrize("depth", [160, 200])
def test_a_very_deep_block_trains_and_folds(depth, tmp_path):
    rng = seeded(0)
    layers = [each for _ in range(depth) for each in (conv(4, padding=1, bias=False), nl.ReSPro())]
    head = [nl.Rescale(momentum=1), nl.Flatten(), nl.Linear(32, 4, bias=False)]
    model, x = nl.Sequential(*layers, *head), rng.random((4, 4, 8), np.float32)
    optimizer, losses = nl.Adam(model.parameters(), lr=1e-4), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(nl.cross_entropy(model(x), np.arange(4)))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1].item() < losses[0].item()
    model(x)
    expected = model.eval()(x).numpy()
    assert np.abs(expected).max() > 0.1
    for strategy in ("layers", "collapse"):
        program = nl.fold(model, (4, 8), strategy=strategy)
        assert_close(program(x), expected, 1e-3)
        assert_close(in_onnx_runtime(program, x, tmp_path), expected, 1e-3)


def test_a_deep_block_has_pytorchs_gradients(rng, device):
    layers = [each for i in range(36) for each in (nl.Linear(4, 4, bias=i < 20), nl.ReSPro())]
    assert_matches_pytorch(nl.Sequential(*layers, nl.Rescale()), (3, 4), rng, device)


def test_a_block_beyond_float64_states_the_limit():
    shrink = nl.Linear(1, 1, bias=False)
    shrink.weight.data[...] = 0.1
    model = nl.Sequential(*[shrink, nl.ReSPro(2.0)] * 300, nl.Rescale())
    with pytest.raises(ValueError, match="too deep"):
        model(np.ones((2, 1), np.float32))


@pytest.mark.parametrize(("alpha", "depth"), [(1e-200, 1), (5e-324, 1), (1e-30, 12)])
def test_an_alpha_that_overflows_is_named(alpha, depth):
    model = nl.Sequential(*[nl.ReSPro(alpha)] * depth)
    for use in (lambda: model(np.ones((2, 3))), lambda: nl.fold(model, (3,))):
        with pytest.raises(ValueError, match=r"alpha of .* is too small"):
            use()


def test_check_finds_a_program_that_differs_and_leaves_the_model_alone(rng):
    model = nl.Sequential(nl.Linear(4, 3), nl.BatchNorm(3), nl.Dropout())
    pixels, state = rng.integers(256, size=(70, 4), dtype=np.uint8), model.state_dict()
    program = nl.fold(model, (4,), check=pixels)
    assert all(each.training for each in model.modules())
    np.testing.assert_equal(model.state_dict(), state)
    for factor in (1.01, np.nan):
        wrong = Program([*program.stages, ScaleShift(np.array([factor]))], (4,))
        with pytest.raises(FoldError, match="differs from the model"):
            check_fold(wrong, model, pixels)
    for samples, reason in [(pixels[:0], "no samples"), (pixels[:, :3], "expects")]:
        with pytest.raises(ValueError, match=reason):
            nl.fold(model, (4,), check=samples)


class Capped(nl.Module):
    def __init__(self, stages):
        self.stages = stages

    def forward(self, x):
        return nl.Hardtanh(0, 6)(x)

    def lower(self, input_shape):
        return self.stages


@pytest.mark.parametrize("stages", [[], [Rectifier()], [Clip(0, 6), nl.runtime.Reshape((1, 3))]])
def test_a_lower_that_contradicts_forward_is_named(stages):
    layer = Capped(stages)
    model = nl.Sequential(nl.Linear(2, 3), nl.Sequential(nl.ReLU(), layer))
    with pytest.raises(LoweringError, match=r"Capped \(layer 1\.1\)"):
        nl.fold(model, (2,))
    assert "lower" not in vars(layer)
    nl.fold(model, (2,), check=False)
    layer.stages = [Clip(0, 6)]
    nl.fold(model, (2,))


@pytest.mark.parametrize("levels", [np.float32(1e6), np.linspace(1e6, 2e6, 24, dtype=np.float32)])
def test_a_mean_that_forward_subtracts_exactly_is_not_merged(levels, rng):
    class Standardised(nl.Module):
        def __init__(self):
            self.head = nl.Linear(math.prod(SHAPE), 3)

        def forward(self, x):
            return self.head(((x - levels) / 3).flatten(1))

    model, x = Standardised(), (levels + rng.standard_normal((4, *SHAPE))).astype(np.float32)
    assert_close(nl.fold(model, SHAPE)(x), model(x).data, 1e-5)
