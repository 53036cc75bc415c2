"""Each CUDA kernel against the NumPy kernel that it replaces. Layers meet PyTorch elsewhere."""

import itertools
import math
import operator

import numpy as np
import pytest

from nplayers.autograd import Parameter, optim, updates
from nplayers.autograd.backend import compute, extreme, to_device, to_host, total, write_each
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.datasets import Dataset, batches
from nplayers.kernels import (
    batch_norm,
    channels,
    convolution,
    pointwise,
    pooling,
    random,
    samples,
    softmax,
    threads,
)
from nplayers.kernels.batches import take
from nplayers.kernels.channels import Limits
from nplayers.kernels.cuda import depthwise, launching
from nplayers.kernels.layout import contiguous
from nplayers.kernels.window import Window, counts
from tests.support.checks import LAYOUTS, TOLERANCE, assert_close, laid_out

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def launched(device, monkeypatch):
    """The names of the kernels that have run."""
    if not launching.can_launch():
        pytest.skip("the mock's kernels need C++")
    names, find = set(), launching._kernel
    # Any kernel may first reorder an array.
    ignored = {"copy_small"}
    monkeypatch.setattr(
        launching, "_kernel", lambda *key: names.update({key[0]} - ignored) or find(*key)
    )
    return names


def moved(value, layout):
    if isinstance(value, batch_norm.Norm):
        return batch_norm.Norm(*(moved(each, layout) for each in value))
    if not isinstance(value, np.ndarray):
        return value
    return laid_out(value, layout, "cuda") if value.ndim else to_device(value, "cuda")


def assert_same(function, *arguments, layout="channels-last"):
    expected, found = function(*arguments), function(*(moved(each, layout) for each in arguments))
    if isinstance(expected, np.ndarray):
        expected, found = [expected], [found]
    for theirs, ours in zip(expected, found, strict=True):
        assert_close(ours, theirs, TOLERANCE[arguments[0].dtype.type])


def random_axes(rng, dilated=True):
    rank = rng.integers(1, 4)
    taps, stride, dilation = rng.integers(1, 4, (3, rank)).tolist()
    dilation = dilation if dilated else [1] * rank
    padding = [int(rng.integers(n // 2 + 1)) for n in taps]
    window = Window(taps, stride, padding, dilation, ceil_mode=bool(rng.integers(2)))
    size = [(n - 1) * d + int(rng.integers(1, 5)) for n, d in zip(taps, dilation, strict=True)]
    return window.axes(tuple(size)), size, taps


def both_passes(x, weight, bias, g, axes, groups=1, modes=None):
    x, weight = convolution.held(x, weight, axes, groups, modes)
    y = convolution.convolve(x, weight, axes, groups, bias)
    again = convolution.weight_gradient
    return y, *convolution.gradients(x, g, weight, axes, groups), again(x, g, weight, axes, groups)


@each_type
def test_convolutions(dtype, rng, launched, monkeypatch):
    for case in range(24):
        axes, size, taps = random_axes(rng)
        depth, layout = (3, 4, 8)[case % 3], LAYOUTS[case % 4]
        shapes = (5, depth, *size), (2, depth, *taps), (2,), (5, 2, *counts(axes))
        x, weight, bias, g = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
        if case > 15:  # Several tiles.
            image = max(x[0].size, math.prod(counts(axes)) * weight[0].size)
            monkeypatch.setattr(threads, "GPU_TILE_BYTES", 2 * image * x.itemsize)
        assert_same(both_passes, x, weight, bias, g, axes, layout=layout)
    assert launched == {"unfold", "unfold_packed", "fold"}


@each_type
@pytest.mark.parametrize("taps", [1, 2])
@pytest.mark.parametrize("contract", [(), (2,), (3, 2), (2, 3, 2, 3, 2)])
def test_a_weight_is_reordered_with_the_windows(contract, taps, dtype, rng):
    """It is larger than they are. The last has too many axes for that, and is copied apart."""
    axes, depth = Window((taps, taps), (1, 1), (0, 0), (1, 1)).axes((2, 3)), 2 * math.prod(contract)
    own = (50, 2, taps, taps, *contract[::-1], 2, 3)
    shapes = (1, depth, 2, 3), own, (300,), (1, 300, *counts(axes))
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    assert_same(both_passes, *arrays, axes, 1, len(contract), layout=LAYOUTS[0])


@each_type
def test_depthwise_convolutions(dtype, rng, launched, monkeypatch):
    for case in range(24):
        axes, size, taps = random_axes(rng)
        depth = (2, 5, 70)[case % 3]
        shapes = (3, depth, *size), (depth, 1, *taps), (depth,), (3, depth, *counts(axes))
        x, weight, bias, g = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
        if case > 11:  # A thread sums several pixels.
            monkeypatch.setattr(depthwise, "MOST_SUMMERS", case // 5 * weight.size - 300)
        bias = bias if case % 5 else None
        assert_same(both_passes, x, weight, bias, g, axes, depth, layout=LAYOUTS[case % 4])
    assert launched == {"depthwise", "depthwise_transpose", "depthwise_parts"}


@pytest.mark.parametrize("other", [(), (5,), (3, 1, 1), (2, 3, 1, 1), (2, 3, 4, 5)])
def test_arithmetic_keeps_a_memory_order(other, rng):
    x, y = rng.standard_normal((2, 3, 4, 5)), rng.standard_normal(other)
    a, b = moved(x, "channels-last"), moved(y, "channels-last" if y.ndim == 4 else LAYOUTS[0])
    for found, wanted in (compute(operator.sub, a, b), x - y), (compute(operator.sub, b, a), y - x):
        assert found.strides == a.strides
        np.testing.assert_array_equal(to_host(found), wanted)


@each_type
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_gelu(name, dtype, rng, launched):
    (x, g), row = 4 * rng.standard_normal((2, 5, 3, 7, 6)).astype(dtype), FUNCTIONS[name]
    for layout in LAYOUTS:
        assert_same(pointwise.evaluate, x, row, 0.0, layout=layout)
        y = pointwise.evaluate(x, row, 0.0)
        assert_same(pointwise.gradient, x, y, g, row, 0.0, layout=layout)
    assert launched == ({"gelu", "gelu_gradient"} if name == "gelu" else set())


@each_type
def test_pooling(dtype, rng, launched):
    for case in range(16):
        axes, size, _ = random_axes(rng, dilated=False)
        x = rng.integers(3, size=(2, 3, *size)).astype(dtype)  # With ties.
        g = rng.standard_normal((2, 3, *counts(axes))).astype(dtype)
        assert_same(pooling.average, x, axes, case % 2 == 0)
        assert_same(pooling.average_transpose, g, axes, case % 2 == 0)
        assert_same(pooling.maximum, x, axes, layout=LAYOUTS[case % 4])
        x[rng.random(x.shape) < 0.1] = np.nan
        y = pooling.maximum(x, axes)
        np.testing.assert_array_equal(to_host(pooling.maximum(to_device(x, "cuda"), axes)), y)
        assert_same(pooling.maximum_gradient, x, y, g, axes)
    assert launched == {"average", "average_transpose", "maximum", "maximum_gradient"}


@each_type
@pytest.mark.parametrize("shape", [(7, 3), (9, 1, 5, 11), (40, 5, 3, 7), (1, 300, 2)])
def test_channels(shape, dtype, rng, launched):
    x, g = rng.standard_normal((2, *shape)).astype(dtype)
    weight, bias, slopes = rng.standard_normal((3, shape[1])).astype(dtype)
    size = x.size // shape[1]
    norm = batch_norm.norm(*batch_norm.statistics(x, size, list), 0.1, weight, bias)
    sharings = None, list, lambda sums: [2 * each for each in sums]
    activations = None, slopes, slopes[:1], Limits(0, math.inf), Limits(-0.5, 0.25)
    for layout in LAYOUTS:
        assert_same(batch_norm.moments, x, layout=layout)
        assert_same(channels.prelu, x, slopes, layout=layout)
        assert_same(channels.prelu_gradients, x, g, slopes, layout=layout)
        for activation in activations:
            assert_same(channels.scale_shift, x, weight, bias[:1], activation, layout=layout)
            for sum_each in sharings:
                assert_same(
                    batch_norm.gradients, x, g, norm, activation, size, sum_each, layout=layout
                )
    assert launched == {"moments", "scale_shift", "prelu_gradients", "norm_sums", "norm_gradients"}


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_samples(scale, rng, launched):
    for shape in [(1, 1), (300, 3, 7), (2, 9001)]:
        a, b = rng.standard_normal((2, *shape), np.float32)
        assert_same(samples.norms, a * np.float32(scale))
        assert_same(samples.dots, a * np.float32(scale), b)
    assert launched == {"dot_parts", "sum_parts"}


@each_type
def test_dropout_draws_the_same_bits(dtype, launched):
    x, draws = np.ones((30, 17), dtype), (0.3, 2**32 - 100, np.uint32([2**32 - 1, 12345]))
    found = random.dropout_factors(to_device(x, "cuda"), *draws)
    np.testing.assert_array_equal(to_host(found), random.dropout_factors(x, *draws), strict=True)
    assert launched == {"dropout_factors"}


@each_type
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction, dtype, rng, launched):
    logits, labels = rng.standard_normal((270, 7)).astype(dtype), rng.integers(7, size=270)
    options = [300, 1], [None, rng.random(7)], [-100, 3], [0.0, 0.2]
    for scale, weight, ignored, smoothing in itertools.product(*options):
        by = softmax.LossOptions(weight, ignored, smoothing, reduction)
        given = np.where(labels[:, None] == ignored, np.nan, scale * logits)
        assert_same(
            lambda x, by=by: softmax.cross_entropy(x, labels, by, True), given, layout="strided"
        )
    with pytest.raises(ValueError, match="label 7 is not among"):
        softmax.cross_entropy(to_device(logits, "cuda"), labels + 1, by, False)
    assert launched - {"reduce_small"} == {"cross_entropy"}


@each_type
@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_averages(momentum, dtype, rng, launched):
    x = (3 + rng.standard_normal((9, 300))).astype(dtype)

    def tracked(weight, bias, total, squares, *running):
        before = batch_norm.Running(*running)
        norm, after = batch_norm.track(weight, bias, 0.1, [total, squares], 9, before, momentum)
        return *norm, *after

    weight, bias, *running = rng.random((4, 300), dtype)
    assert_same(
        tracked, weight, bias, *batch_norm.moments(x), *running, np.array(4), layout="strided"
    )
    assert launched == {"track"}


def test_more_copies_than_one_launch_takes(rng, launched):
    def views(array):
        yield from (array, array[1, 1, 1, 1, 1, 1, 1, ...], array[:0], array[::-1, :, ::2], array.T)
        yield from (array.transpose(order) for order in orders)

    orders = [rng.permutation(7).tolist() for _ in range(20)]
    for dtypes in [np.float32, np.float64, np.int64, np.uint8], [np.float32] * 5:
        arrays = [rng.integers(200, size=(2, 3, 4, 2, 3, 2, 2)).astype(each) for each in dtypes]
        sources = [view for each in arrays for view in views(to_device(each, "cuda"))]
        targets = [to_device(np.zeros(each.shape, each.dtype), "cuda") for each in sources]
        write_each(*targets, sources=sources)
        for ours, theirs in zip(targets, [v for each in arrays for v in views(each)], strict=True):
            np.testing.assert_array_equal(to_host(ours), theirs, strict=True)
        for target, source in zip(targets, sources, strict=True):
            np.testing.assert_array_equal(to_host(contiguous(source)), to_host(target), strict=True)
    assert launched == {"copy_each"}


@each_type
def test_small_reductions_over_any_axes(dtype, rng, launched):
    for shape in (), (300,), (3, 1, 4, 5, 2), (40, 7, 9):
        x = np.array(rng.standard_normal(shape), dtype)
        spoilt = np.where(rng.random(shape) < 0.05, np.nan, x)
        for chosen in itertools.product([0, 1], repeat=len(shape)):
            axes = tuple(np.flatnonzero(chosen).tolist())
            assert_close(total(to_device(x, "cuda"), axes), total(x, axes), 10 * TOLERANCE[dtype])
            for which in "max", "min":
                found = to_host(extreme(to_device(spoilt, "cuda"), axes, which))
                np.testing.assert_array_equal(found, extreme(spoilt, axes, which), strict=True)
    assert launched == {"reduce_small"}


@each_type
@pytest.mark.parametrize("most", [0.5, 1e6])
def test_clipping_of_more_gradients_than_one_launch_takes(most, dtype, rng, launched):
    def clipped(*grads):
        norm, results = updates.clipped(*grads, max_norm=most, power=2.0)
        return norm, *results

    sizes = [4096, 4097, *rng.integers(1, 50, 170)]
    assert_same(
        clipped, *(rng.standard_normal((n, 2)).astype(dtype) for n in sizes), layout="strided"
    )
    assert launched == {"square_parts", "clip_gradients"}


class Halved(optim.Adam):
    def update(self, weight, grad, state, group):
        return (weight + super().update(weight, grad, state, group)) / 2


@pytest.mark.parametrize(
    ("kernel", "make"),
    [
        ("sgd", lambda params: optim.SGD(params, 0.1, 0.9, weight_decay=0.1, nesterov=True)),
        ("adam", lambda params: optim.AdamW(params, 0.1)),
        ("adam", lambda params: Halved(params, 0.1)),
        ("rmsprop", optim.RMSprop),
        ("sgd", lambda params: optim.SGD(params, 0.1, weight_decay=0.1)),
        ("sgd", lambda params: optim.SGD(params, 0.1, 0.9, dampening=0.3)),
        (
            "adam",
            lambda params: optim.Adam(params, 0.1, (0.9, 0.5), weight_decay=0.1, amsgrad=True),
        ),
        ("rmsprop", lambda params: optim.RMSprop(params, momentum=0.5, centered=True)),
    ],
)
def test_updates_of_more_parameters_than_one_launch_takes(kernel, make, rng, launched):
    sizes = [0, 256, 257, *rng.integers(1, 700, 90)]
    types = [np.float64, np.float64, *[np.float32] * len(sizes)]
    values = [rng.standard_normal((3, n)).astype(t) for n, t in zip(sizes, types, strict=False)]

    def trained(device):
        parameters = [Parameter(to_device(each[0], device)) for each in values]
        optimizer = make(parameters)
        for step in (1, 2):
            for parameter, each in zip(parameters, values, strict=True):
                parameter.grad = to_device(each[step], device)
            parameters[5].grad = parameters[5].grad if step == 2 else None  # Its count lags.
            optimizer.step()
        return [each.data for each in parameters]

    for ours, theirs in zip(trained("cuda"), trained("cpu"), strict=True):
        assert_close(ours, theirs, 1e-6)
    assert launched == {kernel}


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(5,), (2, 9), (3, 6, 5), (2, 4, 5, 6)])
def test_batches_are_those_of_the_host(shape, dtype, rng, launched):
    inputs = rng.integers(1, 255, (23, *shape)).astype(dtype)
    data = Dataset(inputs, np.arange(23) % 2).subset(np.arange(22, 1, -1))
    samples = to_device(data.take(slice(None)), "cuda")
    shifts = {"crop": 3, "flip": True} if len(shape) > 1 else {}
    for options in ({}, {"reflect": True, "alternate": True}, {"rank": 1, "ranks": 3}):
        options |= shifts | {"shuffle": True, "seed": 3, "epoch": 1}
        picks = batches(data, 10, deferred=True, **options)
        for deferred, whole in zip(picks, batches(data, 10, **options), strict=True):
            found = take(samples, None, deferred.inputs, "reflect" in options)
            np.testing.assert_array_equal(to_host(found), whole.inputs, strict=True)
    assert launched == {"take_batch"}
