"""Dead channels are dropped, and channels that only look dead are not."""

from collections import Counter

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.folding.rules.channels import drop_dead_channels
from tests.support.checks import assert_close

RELU, SHAPE = rt.Rectifier(), (3, 8, 8)


def layer(*shape, rows=1.0, columns=1.0, bias=None, **options):
    """A layer whose first two rows or columns are scaled, with `bias` in the first two."""
    rng = np.random.default_rng(shape)
    weight, biases = rng.standard_normal(shape), rng.standard_normal(shape[0])
    weight[:2] *= rows
    weight[:, :2] *= columns
    biases[:2] = biases[:2] if bias is None else bias
    return (rt.Dense if len(shape) == 2 else rt.Convolution)(weight, biases, **options)


def dropped(stages, shape=SHAPE, tolerance=1e-4, x=None):
    """How many channels go, once the outputs are seen to stay."""
    graph, fired = rt.Graph.of(stages), Counter()
    x = np.random.default_rng(1).standard_normal((4, *shape)) if x is None else x
    assert_close(drop_dead_channels(graph, shape, tolerance, fired).run(x), graph.run(x), 1e-10)
    return fired.total()


PADDED = {"padding": (1, 1)}
EVEN = {
    "activation": [rt.Elementwise("tanh"), layer(4, 6, 3, 3)],
    "slopes": [rt.Rectifier(np.arange(6.0)), rt.ScaleShift(*np.ones((2, 6))), layer(4, 6, 1, 1)],
    "depthwise": [RELU, layer(12, 1, 3, 3, groups=6), rt.Clip(0, 6), layer(4, 12, 1, 1)],
    "maximum": [rt.MaxPool((3, 3), **PADDED), layer(4, 6, 1, 1)],
    "mean": [RELU, rt.Reduce("mean", (1, 2)), rt.Reshape((6,)), layer(4, 6)],
    "flattened border": [rt.Pad((0, 0, 0), (0, 1, 1)), rt.Reshape((294,)), layer(4, 294)],
}
UNEVEN = {
    "padded layer": [RELU, layer(4, 6, 3, 3, **PADDED)],
    "pad": [RELU, rt.Pad((0, 0, 0), (0, 1, 1)), layer(4, 6, 3, 3)],
    "padded depthwise": [RELU, layer(6, 1, 3, 3, groups=6, **PADDED), layer(4, 6, 1, 1)],
    "padded pool": [RELU, rt.AveragePool((3, 3), **PADDED), layer(4, 6, 1, 1)],
}


@pytest.mark.parametrize("name", EVEN)
def test_a_constant_channel_moves_into_the_next_bias(name):
    zeros, decayed = (layer(6, 3, 3, 3, rows=size, bias=0.7) for size in (0, 1e-30))
    assert dropped([zeros, *EVEN[name]], tolerance=0) == 2
    assert dropped([decayed, *EVEN[name]]) == 2
    assert dropped([decayed, *EVEN[name]], tolerance=0) == 0


@pytest.mark.parametrize("name", UNEVEN)
def test_at_a_padded_border_only_zero_is_constant(name):
    assert dropped([layer(6, 3, 3, 3, rows=0, bias=0.7), *UNEVEN[name]]) == 0
    assert dropped([layer(6, 3, 3, 3, rows=0, bias=-0.7), *UNEVEN[name]]) == 2


def test_unread_channels_go_and_one_channel_always_stays():
    assert dropped([layer(6, 3, 3, 3), RELU, layer(4, 6, 3, 3, columns=1e-30, **PADDED)]) == 2
    assert dropped([layer(2, 5, rows=0), RELU, layer(3, 2)], (5,)) == 1


def test_a_channel_with_another_reader_stays():
    assert dropped([layer(6, 5, rows=0), rt.Skip([RELU, layer(6, 6)])], (5,)) == 0


@pytest.mark.parametrize(
    "later",
    [
        [RELU, layer(4, 6, columns=1e12)],
        [rt.ScaleShift(np.array([1e12, 1e12, 1, 1, 1, 1])), RELU, layer(4, 6)],
        [RELU, rt.Dense(np.eye(6)), RELU, layer(4, 6, columns=1e12)],
        [rt.Binarize(), layer(4, 6)],
    ],
)
def test_small_weights_that_are_scaled_up_later_stay(later):
    assert dropped([layer(6, 5, rows=1e-12, bias=0), *later], (5,)) == 0


@pytest.mark.parametrize(
    ("weight", "activation", "sizes"),
    [
        ([[1e-30, 0], [0, 1]], RELU, [1e30, 1]),
        ([[1e-12, 1e-12], [1, 1]], rt.Elementwise("tanh"), [1e12, 1e12]),
        ([[1e-12, 1e-12], [-1, -1]], RELU, [1e12, 1e12]),
    ],
)
def test_small_weights_that_meet_huge_inputs_stay(weight, activation, sizes):
    x = np.random.default_rng(0).random((4, 2)) * sizes
    assert dropped([rt.Dense(np.array(weight)), activation, layer(3, 2)], (2,), x=x) == 0


def test_fold_drops_them_without_a_check():
    model = nl.Sequential(nl.Linear(5, 8), nl.ReLU(), nl.Linear(8, 3))
    model[0].weight.data[:3] *= 1e-30
    program, x = nl.fold(model, (5,), check=False), np.random.default_rng(0).random((4, 5), "f")
    assert program.report["rules"]["dead channels dropped"] == 3
    assert_close(program(x), model(x).numpy(), 1e-5)
