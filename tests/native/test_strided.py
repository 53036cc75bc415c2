"""The general C kernels give what NumPy gives, for any strides, types and number of threads."""

import math
import operator

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd import backend
from nplayers.autograd.backend import compute
from nplayers.autograd.elementwise import FUNCTIONS, formulas
from nplayers.kernels import convolution, dense, layout, random, softmax, tables
from nplayers.kernels.window import Window, counts

SPECIAL = [0, -0.0, 1, -1, 0.5, -2.5, 1e-30, 80, np.inf, -np.inf, np.nan]
KEYS = np.array([12345, 2**32 - 7], np.uint32)


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def scattered(rng, shape, dtype=np.float32):
    """Random numbers whose axes lie in any order, and may skip or run backwards."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    values = rng.normal(0, 3, [shape[axis] * abs(steps[axis]) for axis in order])
    values = np.asarray(abs(values) if dtype == np.uint8 else values).astype(dtype)
    return values.transpose(np.argsort(order))[(*(slice(None, None, n) for n in steps), ...)]


def random_shape(rng):
    shape = rng.integers(1, 6, rng.integers(5))
    shape[: rng.integers(2)] *= rng.choice([1, 9, 140])
    return tuple(rng.permutation(shape).tolist())


def assert_alike(found, wanted, tolerance=1e-5):
    for ours, numpys in zip(found, wanted, strict=True):
        assert (ours.shape, ours.dtype) == (numpys.shape, numpys.dtype)
        scale = np.abs(numpys[np.isfinite(numpys)].astype(float)).max(initial=1)
        np.testing.assert_allclose(ours, numpys, rtol=0, atol=tolerance * scale)


def mixture(x, y, z, number):
    larger = np.where((x > y) & ~(z == 0), x, y * number)
    return larger - z, larger.astype(np.float32), larger <= 1.5, x


@pytest.mark.parametrize("seed", range(40))
def test_a_formula_broadcasts_and_converts(both, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    others = [np.float32, np.float64, np.uint8, np.int32, np.int64, bool]
    x = scattered(rng, shape, rng.choice(others[:2]))
    y, z = (
        scattered(rng, [n if rng.random() < 0.6 else 1 for n in shape[rng.integers(2) :]], dtype)
        for dtype in (np.float32, rng.choice(others))
    )
    found, wanted = both(lambda: compute(mixture, x, y, z, 0.75))
    assert_alike(found, map(np.asarray, wanted))
    assert both.calls["formula"] and not np.may_share_memory(found[-1], x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_operation_on_special_values(both, dtype):
    x = np.array(SPECIAL, dtype)
    unary = "negative sign abs floor sqrt exp expm1 log log1p tanh sin cos isnan square"
    binary = "add subtract multiply divide power maximum minimum equal not_equal"
    binary += " less less_equal greater greater_equal"
    calls = [(getattr(np, name), x) for name in unary.split()]
    calls += [(getattr(np, name), x, x[:, None]) for name in binary.split()]
    calls += [(formulas(FUNCTIONS["power"], p)[0], x[:-2]) for p in (1, 2, 3, 0.5, -0.5, -1, 2.5)]
    for call in calls:
        found, wanted = both(lambda call=call: compute(*call))
        np.testing.assert_allclose(found, wanted, 30 * np.finfo(dtype).eps, strict=True)
    assert set(both.calls) == {"formula"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_row_of_the_table_is_one_formula(both, rng, name):
    x, g = rng.normal(0, 3, (2, 700)).astype(np.float32)
    value, gradient = formulas(FUNCTIONS[name], 1.5)
    assert_alike(*both(lambda: [y := compute(value, x), compute(gradient, x, y, g)]))
    assert both.calls["formula"] >= 2


def exchange(a, b):
    total = a + b
    a[...] = b
    b *= total


def test_a_formula_reads_all_before_it_writes(both, rng):
    given = rng.normal(size=(2, 30, 700)).astype(np.float32)

    def exchanged():
        a, b = given.copy()
        compute(exchange, a, b[::-1])
        return a, b

    assert_alike(*both(exchanged))
    assert both.calls["formula"]


def test_what_a_formula_would_get_wrong_is_left_to_numpy(both):
    large, pixels = np.array([2**60 + 1]), np.array([200], np.uint8)
    x = np.ones(3, np.float32)
    for call in [
        (operator.add, large, 1),
        (operator.eq, large, 2**60),
        (operator.add, pixels, pixels),
        (operator.add, x.astype(np.float16), 1),
        (operator.add, x.astype(">f4"), 1),
        (operator.mod, x, 2),
        (operator.neg, x[:0]),
    ]:
        np.testing.assert_array_equal(*both(lambda call=call: compute(*call)), strict=True)
    nl.set_engine("c")
    with pytest.raises(ValueError, match="broadcast"):
        compute(operator.add, x, x[:2])
    with pytest.raises(ValueError, match="read-only"):
        backend.write(np.broadcast_to(x, (2, 3)), 0)
    assert not both.calls


def test_a_result_keeps_the_memory_order_of_the_largest_argument(c_engine):
    x = layout.channels_first(np.ones((2, 5, 4, 3), np.float32))
    assert backend.multiply(np.ones((3, 1, 1), np.float32), x).strides == x.strides


@pytest.mark.parametrize("seed", range(40))
def test_reductions_copies_and_reshapes(both, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng) if seed > 3 else [(70000,), (9000, 7), (3, 90, 600), (2, 1, 3)][seed]
    x = scattered(rng, shape, rng.choice([np.float32, np.float64]))
    axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.6).tolist())
    x[(0,) * x.ndim] = np.nan if seed % 5 == 4 else 0
    sizes = (-1, *shape[rng.integers(x.ndim + 1) :])

    def results():
        extremes = (backend.extreme(x, axes, which) for which in ("max", "min"))
        found = backend.total(x, axes), *extremes, backend.copied(x), backend.reshaped(x, sizes)
        return [np.asarray(each) for each in found]

    found, wanted = both(results)
    assert_alike(found, wanted, 1e-4)
    assert np.may_share_memory(found[-1], x) == np.may_share_memory(x.reshape(sizes), x)
    assert both.calls["reduce"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((7,), (7,)),
        ((7,), (3, 7, 5)),
        ((3, 5, 7), (7,)),
        ((2, 3, 5, 7), (7, 20)),
        ((5, 7), (4, 7, 33)),
        ((3, 1, 9, 300), (2, 300, 17)),
        ((2, 4, 5000), (2, 5000, 6)),
        ((40, 30, 40), (40, 40, 50)),
    ],
)
def test_batched_products(both, rng, first, second):
    a, b = scattered(rng, first), scattered(rng, second)
    assert_alike(*both(lambda: [np.asarray(backend.matmul(a, b))]))
    assert both.calls["matmul"]


def test_a_large_transposed_matrix(both, rng):
    a, b = (rng.normal(size=shape).astype(np.float32) for shape in ((270, 1030), (270, 261)))
    assert_alike(*both(lambda: [dense.matmul(a.T, b)]))
    assert both.calls["matmul"]


@pytest.mark.parametrize("sizes", [(1, 5, 3), (33, 20, 130), (4, 9000, 21), (300, 600, 70)])
def test_a_dense_layer_adds_its_bias_once(both, rng, sizes):
    x, matrix, bias = (scattered(rng, shape) for shape in (sizes[:2], sizes[1:], sizes[2:]))
    assert_alike(*both(lambda: [dense.linear(x, matrix, 100 * bias)]))
    assert both.calls["matmul"]


@pytest.mark.parametrize("seed", range(15))
def test_picking_and_random_numbers(both, seed):
    rng = np.random.default_rng(seed)
    x = scattered(rng, (5, *random_shape(rng)))
    x = layout.channels_first(np.ones((3, 7, 9, 20), np.float32)) if seed == 0 else x
    axis = int(rng.integers(x.ndim))
    indices = rng.integers(-x.shape[axis], x.shape[axis], 11)

    def results():
        taken = layout.take(x, indices, axis)
        return [
            layout.take_transpose(taken, indices, axis, x.shape[axis]),
            layout.concatenate([x, taken], axis),
            random.dropout_factors(x, 0.3, 2**32 - 9, KEYS),
            random.noise(x, 77, KEYS),
            *random.deal(x, 3, seed, KEYS),
        ]

    assert_alike(*both(results))
    assert {"take", "take_transpose", "draw", "deal"} <= set(both.calls)


def test_noise_is_nearly_normal():
    noise = random.noise(np.empty(200_000, np.float32), 0, KEYS)
    assert abs(noise.mean()) < 0.01 and abs(noise.std() - 1) < 0.01
    assert abs((abs(noise) < 1).mean() - 0.683) < 0.02
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.01


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("seed", range(8))
def test_cross_entropy(both, seed, reduction):
    rng = np.random.default_rng(seed)
    count, classes = [(1, 1), (33, 6), (3000, 3), (5, 5000)][seed % 4]
    logits, labels = 20 * scattered(rng, (count, classes)), rng.integers(classes, size=count)
    labels[rng.random(count) < 0.2 * (seed > 3)] = -100
    by = softmax.LossOptions(
        rng.random(classes) if seed % 2 else None, -100, seed % 3 / 4, reduction
    )
    found, wanted = both(lambda: softmax.cross_entropy(logits, labels, by, True))
    assert_alike(found, map(np.asarray, wanted))
    assert both.calls["cross_entropy"]


def test_a_tables_categories(both, rng):
    cells = rng.choice([0, 1, 2, 7, 1.5, -1, 1e9, np.nan, np.inf], (4, 50)).astype(np.float32)
    keys = np.array([0, 2, 2 * tables.KEY_BASE + 1, 2 * tables.KEY_BASE + 7, 2**63 - 1])
    vectors, gains, g = (scattered(rng, shape).copy() for shape in ((5, 3), (4,), (4, 3, 50)))

    def results():
        slots = tables.find_slots(cells, keys)
        tables.add_vectors(y := g.copy(), vectors, slots, gains)
        return slots, y, tables.vector_gradients(g, vectors.shape, slots, gains)

    assert_alike(*both(results))
    assert both.calls["find_slots"] and both.calls["add_vectors"]


@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (2, 1), (3, 1), (5, 1), (3, 2), (5, 2)])
@pytest.mark.parametrize(("channels", "size"), [(16, (3, 1)), (19, (7, 8)), (40, (30, 35))])
def test_the_usual_depthwise_filters(both, rng, taps, stride, channels, size):
    axes = Window((taps,) * 2, (stride,) * 2, (taps // 2,) * 2, (1, 1)).axes(size)
    x, g = (scattered(rng, (9, channels, *each)) for each in (size, counts(axes)))
    weight, bias = scattered(rng, (channels, 1, taps, taps)), scattered(rng, (channels,))

    def results():
        y = convolution.convolve(x, weight, axes, channels, bias)
        return y, *convolution.gradients(x, g, weight, axes, channels)

    assert_alike(*both(results))


def test_results_do_not_depend_on_the_threads(c_engine, rng, monkeypatch):
    x, labels = rng.normal(size=(30000, 10)).astype(np.float32), rng.integers(10, size=30000)
    by, found = softmax.LossOptions(None, -100, 0.1, "mean"), []
    for threads in (1, 3):
        monkeypatch.setattr("nplayers.kernels.threads._threads", threads)
        sums = backend.total(x, (0,)), backend.total(x, (0, 1)), backend.matmul(x.T, x)
        found.append([*sums, *softmax.cross_entropy(x, labels, by, True)])
    assert all(map(np.array_equal, *found)) and math.isfinite(found[0][3])
