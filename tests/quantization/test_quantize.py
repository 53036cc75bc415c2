"""`quantize`: what becomes integer, what it loses, what it refuses and what it gives away."""

import numpy as np
import pytest

import nplayers as nl
from nplayers import runtime as rt
from nplayers.onnx.converting import convert_onnx
from nplayers.quantization.lowering import Grid, to_integers
from tests.support import random_graphs
from tests.support.checks import shaken
from tests.support.random_layers import sample_shape, seeded


def kinds(program):
    return [node.primitive.kind for node in program.graph.nodes]


def error(program, small, x):
    return np.abs(small(x) - program(x)).max() / np.abs(program(x)).max()


def noise(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def weights(rng, *shape):
    return noise(rng, *shape) / np.sqrt(np.prod(shape[1:])), noise(rng, shape[0]) / 4


def folded(rng, shape, *layers, **options):
    return nl.fold(shaken(nl.Sequential(*layers), rng).eval(), shape, **options)


def test_pads_sums_and_rectifiers_are_fused(rng):
    same = rt.Convolution(*weights(rng, 8, 8, 3, 3), padding=(1, 1))
    stages = [
        *(rt.Pad((0, 0, 0), (0, 1, 1)), rt.Convolution(*weights(rng, 8, 3, 3, 3), stride=(2, 2))),
        *(rt.Clip(0, 6), rt.Skip([same]), rt.Rectifier(), rt.MaxPool((2, 2))),
        *(rt.Reduce("mean", (1, 2)), rt.Reshape((8,)), rt.Dense(*weights(rng, 5, 8)), rt.Softmax()),
    ]
    program, x = nl.Program(stages, (3, 8, 8)), rng.integers(0, 256, (200, 3, 8, 8), np.uint8)
    small = nl.quantize(program, x[:100])
    assert kinds(small) == [
        *("quantize", "integer_convolution", "residual_convolution", "max_pool"),
        *("integer_average_pool", "reshape", "integer_dense", "dequantize", "softmax"),
    ]
    np.testing.assert_array_equal(small.graph.nodes[0].primitive.run(x / np.float32(255)), x)
    assert small.trained_on.takes_pixels
    assert small.trained_on.outputs == "probabilities"
    assert error(program, small, x[100:]) < 0.02


def test_gates_concatenations_and_channel_scales_stay_in_integers(rng):
    nodes = [
        (rt.Convolution(*weights(rng, 6, 2, 3), padding=(1,)), [0]),
        (rt.Elementwise("sigmoid"), [1]),
        (rt.Multiply(), [1, 2]),
        (rt.Reduce("max", (1,)), [3]),
        (rt.Convolution(*weights(rng, 6, 6, 1)), [4]),
        (rt.Elementwise("hardsigmoid"), [5]),
        (rt.Multiply(), [3, 6]),
        (rt.ScaleShift(*noise(rng, 2, 6)), [1]),
        (rt.Add(), [7, 8, 3]),
        (rt.Concat(0), [9, 1]),
        (rt.AveragePool((2,)), [10]),
        (rt.Convolution(rng.random((4, 12, 3))), [11]),
    ]
    program, x = nl.Program(rt.Graph(nodes), (2, 16)), rng.uniform(-1, 1, (200, 2, 16))
    small = nl.quantize(program, x[:100])
    assert all(rt.quantized.integer_values(small.graph)[1:-1])
    assert {"lookup", "integer_multiply", "integer_add", "max_pool"} <= set(kinds(small))
    assert error(program, small, x[100:]) < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_a_random_network_loses_little_on_new_samples(seed, tmp_path):
    rng = seeded(seed)
    shape = sample_shape(rng, [0, 1, 2, 2, 3][seed % 5])
    program = nl.fold(shaken(random_graphs.network(rng, shape, 10), rng).eval(), shape)
    x = noise(rng, 200, *shape)
    nl.quantize(program, x[:100]).save(tmp_path / "small.h5")
    assert error(program, nl.load(tmp_path / "small.h5"), x[100:]) < 0.05


@pytest.mark.parametrize("strategy", ["layers", "collapse"])
def test_a_block_keeps_int8_weights(strategy, rng, tmp_path):
    block = nl.ConformalLayers(nl.Conv2d(2, 4, 3), nl.ReSPro(), nl.Conv2d(4, 4, 3), nl.ReSPro())
    program = folded(rng, (2, 8, 8), block, nl.Flatten(), nl.Linear(64, 3), strategy=strategy)
    x = noise(rng, 200, 2, 8, 8)
    nl.quantize(program, x[:100]).save(tmp_path / "small.h5")
    small = nl.load(tmp_path / "small.h5")
    layers = small.report["quantization"]["layers"]
    assert layers["int8 weights"] > 0 == layers["float"]
    assert "int8 weights" in small.summary()
    assert error(program, small, x[100:]) < 0.05


def test_only_the_layer_that_loses_stays_in_float(rng):
    """The last layer takes the small difference of two large numbers."""
    large, small = noise(rng, 4, 8) * 300, noise(rng, 4, 8)
    twins = rt.Dense(np.vstack([large + small, large]))
    nodes = [
        *((twins, [0]), (rt.Dense(np.hstack([np.eye(4), -np.eye(4)])), [1])),
        *((rt.Dense(*weights(rng, 4, 8)), [0]), (rt.Concat(0), [2, 3])),
    ]
    program, x = nl.Program(rt.Graph(nodes), (8,)), noise(rng, 200, 8)
    quantized = nl.quantize(program, x[:100])
    assert quantized.report["quantization"]["layers"] == {"int8": 1, "int8 weights": 1, "float": 1}
    assert error(program, quantized, x[100:]) < 0.05


def test_columns_of_very_different_ranges_become_integers(rng):
    spread, mean = np.float32([1e-3, 1, 1e4, 5]), np.float32([0, -3, 0, 2000])
    weight, bias = weights(rng, 16, 4)
    first = rt.Dense(weight / spread, bias - weight @ (mean / spread))
    program = nl.Program([first, rt.Rectifier(), rt.Dense(*weights(rng, 2, 16))], (4,))
    x = noise(rng, 200, 4) * spread + mean
    small = nl.quantize(program, x[:100])
    assert kinds(small).count("integer_dense") == 2
    assert error(program, small, x[100:]) < 0.05


def test_a_target_is_held_to_its_own_spread(rng):
    layer = rt.Dense(noise(rng, 1, 8), np.float32([5000]))
    program, x = nl.Program([layer], (8,)), noise(rng, 200, 8)
    y = program(x[100:])
    assert np.std(nl.quantize(program, x[:100])(x[100:]) - y) < 0.05 * np.std(y)


def test_the_mean_of_two_is_not_biased_by_ties(rng):
    stages = [rt.Convolution(*weights(rng, 4, 2, 1)), rt.AveragePool((2,))]
    program = nl.Program([*stages, rt.Convolution(np.ones((1, 4, 1)))], (2, 64))
    x = rng.uniform(-1, 1, (100, 2, 64))
    errors = nl.quantize(program, x)(x) - program(x)
    assert abs(errors.mean()) < 0.25 * errors.std()


def test_a_variance_does_not_round_to_zero(rng):
    program = folded(rng, (6,), nl.Linear(6, 8), nl.LayerNorm(8), nl.Linear(8, 3))
    x = noise(rng, 100, 6) * 50
    small = nl.quantize(program, x)
    assert kinds(small).count("integer_dense") == 2
    assert np.isfinite(small(x * 0)).all()


def test_given_scales_give_the_rounded_float_result(rng):
    """Also where the output's grid is finer than a multiplier can reach."""
    layer, x = rt.Dense(np.float32([[127, -3], [5, 127]]) / 127), rng.integers(-2, 3, (50, 2)) / 2
    for scale in 0.05, 0.001:
        graph = to_integers(rt.Graph.of([layer]), (2,), {0: Grid(0.5, 9), 1: Grid(scale, 100)})
        expected = layer.run(np.float32(x)).clip(-100 * scale, 155 * scale)
        assert isinstance(graph.nodes[1].primitive, rt.IntegerDense)
        np.testing.assert_allclose(
            graph.run(np.float32(x)), expected, atol=max(scale, 0.008) * 0.51
        )


def test_the_ranges_do_not_reveal_the_extreme_sample(rng):
    program, x = nl.Program([rt.Dense(*weights(rng, 8, 8))], (8,)), noise(rng, 100, 8)
    scales = set()
    for secret in 4.1, 4.3, 4.9:
        x[::2, 0] = secret
        scales.add(nl.quantize(program, x).graph.nodes[0].primitive.scale)
    assert len(scales) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:15], "15 samples are too few"),
        (lambda x: x * 0, "constant"),
        (lambda x: x[[0] * 50], "constant"),
        (lambda x: x[:, [0] * 8], "constant"),
        (lambda x: x[[0, 1, 2] * 50], "only 3 of the samples differ"),
        (lambda x: np.where(x > 2, np.nan, x), "NaN"),
        (lambda x: np.where(x > 2, np.inf, x), "infinity"),
        (lambda x: x[:, :7], r"expects \(N, 8\)"),
    ],
)
def test_samples_that_cannot_calibrate_are_refused(change, message, rng):
    program = nl.Program([rt.Dense(*weights(rng, 8, 8))], (8,))
    with pytest.raises(ValueError, match=message):
        nl.quantize(program, change(noise(rng, 100, 8)))


def test_only_a_float_program_is_taken(rng):
    program, x = nl.Program([rt.Dense(*weights(rng, 8, 8))], (8,)), noise(rng, 16, 8)
    with pytest.raises(ValueError, match="quantized already"):
        nl.quantize(nl.quantize(program, x), x)
    with pytest.raises(TypeError, match="fold or load"):
        nl.quantize(nl.Linear(8, 8), x)


def test_resnet8_keeps_its_accuracy_in_integers(test_data, tmp_path):
    pytest.importorskip("onnx")
    file = test_data / "models" / "mlperf-resnet8-tf2onnx.onnx"
    options = {"pixels": (0, 255), "channels_last": True, "check": False}
    program = convert_onnx(file, tmp_path / "model.h5", None, **options)
    small = nl.quantize(program, nl.datasets.load("cifar10", test_data).images[:100])
    assert small.report["quantization"]["layers"] == {"int8": 10, "int8 weights": 0, "float": 0}
    x = nl.datasets.load("cifar10", test_data, "test").images[:500]
    assert (small(x).argmax(1) == program(x).argmax(1)).mean() >= 0.98
