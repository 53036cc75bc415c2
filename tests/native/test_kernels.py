"""Seeded property tests: each C kernel gives what NumPy gives in float64, on awkward arrays."""

import math

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd import backend, updates
from nplayers.autograd.elementwise import FUNCTIONS
from nplayers.kernels import (
    batch_norm,
    channels,
    convolution,
    dense,
    layout,
    pointwise,
    pooling,
    recurrent,
    samples,
)
from nplayers.kernels.channels import Limits
from nplayers.kernels.compiled.calling import vector_lanes
from nplayers.kernels.window import Window, counts
from nplayers.native.geometry import Geometry
from nplayers.native.pointers import pointer_to

WIDTHS = [1, 2, 3, 5, 8, 15, 16, 17, 24, 33, 48, 70]


@pytest.fixture
def c_engine(each_width, own_engine):
    nl.set_engine("c")
    assert each_width != "16 lanes" or vector_lanes() == 16


def awkward(rng, shape, loc=0.0):
    """Random read-only float32: in C order, channels-last, or a strided view of a larger array."""
    values = rng.normal(loc, 1, shape).astype(np.float32)
    kind = rng.integers(4)
    if kind == 1 and len(shape) > 2:
        values = np.moveaxis(np.ascontiguousarray(np.moveaxis(values, 1, -1)), -1, 1)
    elif kind == 2:
        values = np.repeat(values, 2, axis=-1)[..., ::2]
    elif kind == 3:
        values = np.flip(np.flip(values).copy())
    values.flags.writeable = False
    return values


def check(both, function, *arrays, tolerance=2e-5):
    """C on float32 agrees with NumPy on float32, and with float64, which has no C kernels."""
    listed = lambda result: result if isinstance(result, list | tuple) else [result]  # noqa: E731
    found, reference = map(listed, both(lambda: function(*arrays)))
    exact = listed(function(*(array.astype(np.float64) for array in arrays)))
    for ours, numpys, wanted in zip(found, reference, exact, strict=True):
        assert ours.shape == numpys.shape
        assert ours.dtype == numpys.dtype or ours.ndim == 1  # Sums may be kept in float64.
        scale = max(np.abs(wanted[np.isfinite(wanted)]).max(initial=0), 1)
        np.testing.assert_allclose(ours, wanted, rtol=0, atol=tolerance * scale)


def random_window(rng, rank, kind):
    def draw(low, high):
        return tuple(int(n) for n in rng.integers(low, high + 1, rank))

    if kind == "winograd":
        window = Window((3, 3), (1, 1), draw(0, 3), (1, 1))
    else:
        window = Window(draw(1, 5), draw(1, 3), draw(0, 4), draw(1, 2))
    spans = (d * (k - 1) + 1 for k, d in zip(window.kernel_size, window.dilation, strict=True))
    longest = 300 if rank == 1 else 22
    size = tuple(
        max(span - 2 * p, 1) + int(rng.integers(longest))
        for span, p in zip(spans, window.padding, strict=True)
    )
    return window.axes(size), size


def check_convolution(both, rng, batch, inputs, outputs, groups, axes, size):
    x, g = awkward(rng, (batch, inputs, *size)), awkward(rng, (batch, outputs, *counts(axes)))
    weight = awkward(rng, (outputs, inputs // groups, *(axis.taps for axis in axes)))

    def passes(x, g, weight, bias):
        return [
            convolution.convolve(x, weight, axes, groups, bias),
            convolution.convolver(weight, None, axes, groups)(x),
            convolution.transpose(g, weight, axes, groups),
            convolution.weight_gradient(x, g, weight, axes, groups),
            *convolution.gradients(x, g, weight, axes, groups),
        ]

    check(both, passes, x, g, weight, awkward(rng, (outputs,)))


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("kind", ["direct", "grouped", "depthwise", "winograd"])
def test_convolutions(both, kind, seed):
    rng = np.random.default_rng(seed)
    axes, size = random_window(rng, 2 if kind == "winograd" else 1 + seed % 2, kind)
    inputs, outputs = map(int, rng.choice(WIDTHS[6 * (kind == "winograd") :], 2))
    groups = 1
    if kind == "grouped":
        groups = int(rng.integers(2, 5))
        inputs, outputs = groups * min(inputs, 9), groups * min(outputs + 1, 20)
    elif kind == "depthwise":
        groups = inputs = outputs = max(inputs, 2)
    check_convolution(both, rng, int(rng.integers(1, 6)), inputs, outputs, groups, axes, size)
    if kind != "winograd" or min(counts(axes)) >= 3:
        assert both.calls[kind.replace("grouped", "direct")]


@pytest.mark.parametrize("seed", range(30))
def test_transposes_that_add_windows(both, seed):
    rng = np.random.default_rng(seed)
    taps, stride, padding = (tuple(rng.integers(n, 5, 1 + seed % 2).tolist()) for n in (1, 2, 0))
    size = tuple(k + int(rng.integers(12)) for k in taps)
    axes = Window(taps, stride, padding, (1,) * len(taps)).axes(size)
    check_convolution(both, rng, 7, *map(int, rng.choice(WIDTHS, 2)), 1, axes, size)
    assert both.calls["transposed"]


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "groups", "taps", "size"),
    [
        (40, 16, 20, 1, 3, (16, 31)),  # Winograd, in shards.
        (12, 128, 130, 1, 3, (9, 8)),  # Winograd, by planes.
        (70, 16, 20, 1, 3, (6, 9)),  # Both again, in tiles of three.
        (12, 128, 130, 1, 3, (3, 5)),
        (40, 16, 20, 1, 3, (10, 14)),  # And in tiles of five.
        (12, 128, 130, 1, 3, (4, 5)),
        (30, 128, 130, 1, 3, (7, 7)),  # Tiles that some planes leave out.
        (1, 16, 16, 1, 3, (5, 700)),  # Blocks shorter than a row.
        (2, 16, 16, 1, 3, (7, 703)),
        (33, 3, 6, 1, 5, (30, 31)),
        (5, 3, 6, 1, 5, (9, 12)),  # Widened, where vectors have 16 lanes.
        (5, 2, 1, 1, 3, (9, 24)),  # Widened both ways.
        (9, 70, 300, 1, 1, (3, 3)),  # The gradient in slices of the outputs.
        (70, 40, 40, 40, 3, (9, 9)),
        (3, 6, 18, 6, 3, (9, 9)),  # A channel multiplier.
    ],
)
def test_convolutions_of_many_tasks(both, rng, batch, inputs, outputs, groups, taps, size):
    axes = Window((taps,) * 2, (1, 1), (taps // 2,) * 2, (1, 1)).axes(size)
    check_convolution(both, rng, batch, inputs, outputs, groups, axes, size)
    assert both.calls


@pytest.mark.parametrize(
    ("inputs", "outputs"),
    [(36, 36), (27, 27), (20, 17), (19, 20), (52, 35), (24, 40), (132, 20), (128, 68)],
)
@pytest.mark.parametrize(("batch", "size"), [(1, (3, 3)), (3, (7, 9)), (7, (7, 7)), (9, (15, 15))])
def test_winograd_with_a_few_channels_past_a_vector(both, rng, inputs, outputs, batch, size):
    axes = Window((3, 3), (1, 1), (1, 1), (1, 1)).axes(size)
    check_convolution(both, rng, batch, inputs, outputs, 1, axes, size)
    assert both.calls["winograd_with_gradient"]


@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (5, 1), (7, 2)])
@pytest.mark.parametrize("outputs", [1, 2, 3, 4, 5, 8])
def test_few_outputs_are_widened_to_fill_a_vector(both, rng, outputs, taps, stride, rank):
    size = (5, 24 * stride)[-rank:]
    axes = Window(*((n,) * rank for n in (taps, stride, taps // 2, 1))).axes(size)
    assert Geometry.over(axes, 3, 17, outputs).widening(16) > 1
    check_convolution(both, rng, 3, 17, outputs, 1, axes, size)
    assert both.calls["direct"] and both.calls["direct_gradient"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("width", "groups"), [(3, 1), (20, 1), (20, 20), (6, 2)])
def test_a_value_that_is_not_finite_reaches_its_windows_and_no_other_sample(
    both, rng, width, groups, value
):
    axes = Window((3, 3), (1, 1), (1, 1), (1, 1)).axes((9, 9))
    x, weight = (rng.normal(size=s).astype("f") for s in [(3, width, 9, 9), (width, width, 3, 3)])
    x[1, 0, 0, 0] = x[1, -1, 8, 8] = value
    weight = weight[:, : width // groups]
    for apply in (convolution.convolve, convolution.transpose):
        with np.errstate(invalid="ignore"):
            found, reference = both(lambda apply=apply: apply(x, weight, axes, groups))
        np.testing.assert_allclose(found[::2], reference[::2], atol=1e-3)
        assert not np.isfinite(found[1, 0, :2, :2]).any()
        assert not np.isfinite(found[1, -1, 7:, 7:]).any()


@pytest.mark.parametrize("seed", range(60))
def test_pools(both, seed):
    rng = np.random.default_rng(seed)
    rank, width = 1 + seed % 2, int(rng.choice(WIDTHS))
    taps, stride = (tuple(int(n) for n in rng.integers(1, 5, rank)) for _ in range(2))
    padding = tuple(int(rng.integers(k // 2 + 1)) for k in taps)
    size = tuple(int(2 * k + rng.integers(9)) for k in taps)
    for dilation in (1, 2):
        window = Window(taps, stride if seed % 3 else taps, padding, (dilation,) * rank, seed > 30)
        axes = window.axes(size)
        x, g = (awkward(rng, (3, width, *each)) for each in (size, counts(axes)))
        spoilt = np.round(x)  # With ties.
        for value in (np.nan, np.inf, -np.inf):
            spoilt[rng.random(x.shape) < 0.03] = value

        def maxima(x, g, axes=axes):
            y = pooling.maximum(x, axes)
            return y, pooling.maximum_gradient(x, y, g, axes)

        def means(x, g, axes=axes):
            padded = bool(seed % 4)
            return pooling.average(x, axes, padded), pooling.average_transpose(g, axes, padded)

        check(both, maxima, spoilt, g)
        if dilation == 1:
            check(both, means, x, g)
    assert both.calls["pool"] and both.calls["pool_gradient"]


def random_shape(rng):
    sides = rng.integers(1, 40 if rng.random() < 0.3 else 8, rng.integers(3))
    return (int(rng.integers(4, 9)), int(rng.choice(WIDTHS)), *map(int, sides))


@pytest.mark.parametrize("seed", range(40))
def test_batch_norm_with_each_activation(both, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    size, width = math.prod(shape) // shape[1], shape[1]

    def passes(x, g, weight, bias, slope):
        activation = [None, Limits(0, math.inf), Limits(-0.5, 1), slope[:1], slope][seed % 5]
        mean, variance = batch_norm.statistics(x, size, list)
        by = batch_norm.norm(mean, variance, 0.1, weight, bias)
        y = channels.scale_shift(x, by.scale, by.shift, activation)
        shares = batch_norm.gradients(x, g, by, activation, size, list if seed % 3 else None)
        return [mean, variance, y, *shares, channels.sums(g)]

    numbers = (awkward(rng, (width,)) for _ in range(3))
    check(both, passes, awkward(rng, shape, 3), awkward(rng, shape), *numbers)
    assert {"moments", "scale_shift", "gradient_sums", "input_gradient"} <= set(both.calls)


def test_outputs_that_are_written_past_the_caches(c_engine, rng):
    x, g = rng.standard_normal((2, 2**22 // 3 + 3, 3), np.float32)  # The last row is ragged.
    slope = np.float32([0.5, -2, 0.25])
    np.testing.assert_array_equal(channels.prelu(x, slope), np.where(x > 0, x, slope * x))
    found, _ = channels.prelu_gradients(x, g, slope)
    np.testing.assert_array_equal(found, np.where(x > 0, g, slope * g))


def test_a_large_mean_costs_the_variance_no_digits(c_engine, rng):
    x = rng.normal(1e5, 1, (64, 3, 2000)).astype(np.float32)
    _, variance = batch_norm.statistics(x, 64 * 2000, list)
    np.testing.assert_allclose(variance, x.astype(float).var((0, 2)), rtol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_element_wise_kernels_and_copies(both, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    x, order = awkward(rng, shape).copy("K"), rng.permutation(len(shape))
    for value in (np.inf, -np.inf, 0, np.nan):
        x[rng.random(shape) < 0.02] = value

    def passes(x, g, slope):
        return [
            pointwise.add(x, g),
            backend.multiply(x, g),
            backend.multiply(g[(..., *[slice(1)] * (x.ndim - 2))], x),
            backend.total(g, tuple(range(2, g.ndim))),
            pointwise.relu(x),
            pointwise.relu_gradient(x, g),
            pointwise.hardtanh(x, -0.5, 1.0),
            pointwise.pass_between(x, g, -0.5, 1.0),
            channels.prelu(x, slope),
            *channels.prelu_gradients(g, g * g, slope),
            layout.contiguous(x.transpose(order)),
            layout.contiguous(np.broadcast_to(x[:1], shape)),
        ]

    slope = rng.uniform(0.1, 2, shape[1] if seed % 2 else 1).astype(np.float32)
    check(both, passes, x, awkward(rng, shape), slope)
    assert {"formula", "clip", "pass_between", "copy"} <= set(both.calls)


@pytest.mark.parametrize("name", [name for name, row in FUNCTIONS.items() if row.c_slope])
def test_the_tables_functions(both, rng, name):
    def passes(x, g):
        y = pointwise.evaluate(x, FUNCTIONS[name], 0)
        return y, pointwise.gradient(x, y, g, FUNCTIONS[name], 0)

    for scale in (1e-3, 3, 100):
        x = awkward(rng, (5, 7, 500)) * np.float32(scale)
        check(both, passes, x, awkward(rng, x.shape), tolerance=2e-6)
    found, _ = both(lambda: pointwise.evaluate(np.float32([np.nan]), FUNCTIONS[name], 0))
    assert np.isnan(found).all()
    assert (both.calls[f"function_{name}"], both.calls[f"function_{name}_gradient"]) == (4, 3)


@pytest.mark.parametrize("seed", range(30))
def test_matrix_products(both, seed):
    rng = np.random.default_rng(seed)
    height, depth, width = rng.permutation([rng.integers(2, top) for top in (20, 200, 3000)])
    a, b = (
        awkward(rng, shape) if rng.random() < 0.5 else awkward(rng, shape[::-1]).T
        for shape in ((height, depth), (depth, width))
    )
    check(both, dense.matmul, a, b)
    assert both.calls["matmul"]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("size", [(2, 2), (9, 11), (8, 30)])
def test_pools_of_two_by_two(both, rng, width, size):
    axes = Window((2, 2), (2, 2), (0, 0), (1, 1)).axes(size)

    def passes(x, g):
        y = pooling.maximum(x, axes)
        means = pooling.average(x, axes, True), pooling.average_transpose(g, axes, True)
        return y, pooling.maximum_gradient(x, y, g, axes), *means

    check(both, passes, *(np.round(awkward(rng, (3, width, *s))) for s in (size, counts(axes))))


def test_a_pointer_is_the_arrays_own_address():
    for array in (np.ones(3), np.ones((4, 5), np.float32)[1:, ::-2]):
        assert pointer_to(array).value == array.ctypes.data


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("seed", range(5))
def test_sums_over_samples_at_any_scale(c_engine, seed, scale):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    x, g = awkward(rng, shape) * np.float32(scale), awkward(rng, shape)
    rows, others = (each.reshape(len(x), -1).astype(float) for each in (x, g))
    factors = rng.normal(size=len(x)) / scale**1.5
    np.testing.assert_allclose(samples.norms(x), np.linalg.norm(rows, axis=1), rtol=1e-12)
    np.testing.assert_allclose(samples.dots(x, g), (rows * others).sum(1), rtol=1e-9)
    scaled = samples.scale(x, factors).reshape(rows.shape)
    np.testing.assert_allclose(scaled, rows * factors[:, None], rtol=1e-6)


@pytest.mark.parametrize("size", [1, 37, 40_000])
def test_the_optimisers_updates(both, rng, size):
    def passes(weight, grad, first, second):
        numbers, results = np.array([0.1, 0.9, 0.8, 1e-3, 0.05, 0.97]), []
        for step, *state in [
            (updates.sgd_step, None),
            (updates.sgd_step, first),
            (updates.adam_step, first, second**2, None),
            (updates.adam_step, first, second**2, first**2),
            (updates.rmsprop_step, second**2, None, None),
            (updates.rmsprop_step, second**2 + first**2 + 1, first, second),
        ]:
            state = [None if each is None else each.copy() for each in state]
            results += [step(weight, grad, numbers, *state), *(s for s in state if s is not None)]
        direction = updates.muon_direction(grad, numbers, velocity := first.copy(), 1e-7)
        results += [updates.muon_step(weight, direction, numbers, 2, n, 1e-7) for n in (0, 3)]
        for limit in (0.01, 1e4):
            norm, grads = updates.clipped(grad, first[::-1], max_norm=limit, power=2)
            results += [np.array(norm), *grads]
        return [*results, direction, velocity, updates.add_scaled(weight, grad, -0.3)]

    check(both, passes, *rng.normal(size=(4, size)).astype(np.float32))
    assert set(both.calls) >= {
        "sgd",
        "adam",
        "rmsprop",
        "muon_direction",
        "muon_step",
        "clip_to_norm",
    }


def test_an_empty_batch_trains(each_engine):
    model = nl.Sequential(
        *(nl.Conv2d(3, 16, 3), nl.BatchNorm(16), nl.ReLU(), nl.Conv2d(16, 16, 3), nl.ReSPro()),
        *(nl.MaxPool2d(2), nl.Conv2d(16, 16, 1, groups=16), nl.AvgPool2d(2), nl.PReLU()),
    )
    y = model(np.empty((0, 3, 12, 12), np.float32))
    y.sum().backward()
    assert y.shape == (0, 16, 2, 2)
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_arrays_that_do_not_fit_never_reach_c(both, rng):
    axes = Window((3, 3), (1, 1), (0, 0), (1, 1)).axes((8, 8))
    weight, x = np.ones((4, 2, 3, 3), np.float32), np.ones((1, 2, 8, 8), np.float32)
    unaligned = np.frombuffer(bytes(1) + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    found, reference = both(lambda: pointwise.relu(unaligned))
    np.testing.assert_array_equal(found, reference)
    nl.kernels.set_engine("c")
    last = layout.channels_first(np.ones((1, 4, 4, 2), np.float32))
    with pytest.raises(ValueError):  # NumPy's own, for an image smaller than its axes say.
        convolution.convolve(last, weight, axes)
    assert not both.calls


def test_a_refused_shape_is_planned_once(c_engine, monkeypatch):
    axes = Window((3, 3), (1, 1), (1, 1), (1, 1)).axes((7, 9))
    g, weight = np.ones((2, 9, 7, 9), np.float32), np.ones((9, 18, 3, 3), np.float32)
    wanted = convolution.transpose(g, weight, axes)
    monkeypatch.delattr(Geometry, "over")
    np.testing.assert_array_equal(convolution.transpose(g, weight, axes), wanted)


@pytest.mark.parametrize("seed", range(12))
def test_recurrent_cells(both, seed):
    rng = np.random.default_rng(seed)
    cell = recurrent.Cell("lstm" if seed % 2 else "gru", bool(rng.integers(2)))
    count, steps, features, hidden = (int(size) for size in rng.choice(WIDTHS[:-1], 4))
    rows, state = cell.gates * hidden, (count, hidden)
    shapes = [(count, steps, features), (count, steps + cell.states - 1, hidden), state, state]
    weights = [awkward(rng, s) / 8 for s in [(rows, features), (rows, hidden), (rows,), (rows,)]]

    def passes(x, g, h, c, *arrays):
        given, c = recurrent.Weights(*arrays), c if cell.states == 2 else None
        y, saved = recurrent.recur(x, h, c, given, cell, True, True)
        found = recurrent.gradients(g, recurrent.Forward(x, h, c, y, saved), given, cell, True)
        final, _ = recurrent.recur(x, h, c, given, cell, False)
        return [y, final, *(each for each in found if each is not None)]

    check(both, passes, *(awkward(rng, shape) for shape in shapes), *weights)
    assert both.calls["recur_forward"] and both.calls["recur_backward"]
