"""Pools and convolutions with long windows: PyTorch's results, at a cost in proportion."""

import sys
import tracemalloc

import numpy as np
import pytest

import nplayers as nl
from nplayers.autograd.backend import to_device, to_host
from nplayers.kernels import convolution, piecewise, release_buffers
from tests.support.checks import assert_close, assert_matches_pytorch
from tests.support.random_layers import coin, integers, seeded

LONG = {
    "max": (lambda: nl.MaxPool1d(100_000), (2, 100_000)),
    "max, a remainder": (lambda: nl.MaxPool1d(99_999), (2, 250_000)),
    "max, overlapping": (lambda: nl.MaxPool1d(50_000, 1, 25_000), (2, 100_000)),
    "max, dilated": (lambda: nl.MaxPool1d(20_000, 7, dilation=3), (2, 100_000)),
    "max, square": (lambda: nl.MaxPool2d(224), (3, 224, 224)),
    "max, square, overlapping": (lambda: nl.MaxPool2d(101, 1, 50), (3, 224, 224)),
    "max, mostly padding": (lambda: nl.MaxPool2d(100_001, 1, 50_000), (3, 224, 224)),
    "average": (lambda: nl.AvgPool1d(100_000), (2, 100_000)),
    "average, a remainder": (lambda: nl.AvgPool1d(99_999), (2, 250_000)),
    "average, overlapping": (lambda: nl.AvgPool1d(50_000, 3, 25_000), (2, 100_000)),
    "average, square": (lambda: nl.AvgPool2d(224, 2, 100), (3, 224, 224)),
    "average, sparse": (lambda: nl.AvgPool1d(100_000, algorithm="toeplitz"), (1, 100_000)),
    "filter": (lambda: nl.Conv1d(1, 1, 2_000), (1, 100_002)),
    "filters, depthwise": (lambda: nl.Conv1d(2, 2, 1_000, groups=2), (2, 100_002)),
    "filter as long as the signal": (lambda: nl.Conv1d(1, 2, 100_000), (1, 100_001)),
    "frames": (lambda: nl.Conv1d(1, 2, 10_000, 5_000), (1, 200_000)),
    "patches": (lambda: nl.Conv2d(3, 4, 56, 56), (3, 224, 224)),
    "upsampling": (lambda: nl.ConvTranspose1d(2, 1, 10_000, 10_000), (2, 20)),
}


@pytest.mark.parametrize("name", LONG)
def test_calls_and_memory_do_not_grow_with_the_taps(name, rng):
    make, shape = LONG[name]
    layer, calls = make(), []
    x = nl.Tensor(rng.standard_normal((1, *shape), np.float32), requires_grad=True)

    def step():
        y = layer(x)
        y.backward(y.data)

    release_buffers()
    tracemalloc.start()
    try:
        step()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    sys.setprofile(lambda frame, event, _: calls.append(1) if event == "call" else None)
    try:
        step()
    finally:
        sys.setprofile(None)
    assert len(calls) < 5_000
    assert peak < (40 << 20) * (nl.get_num_threads() if "filter" in name else 1) + (8 << 20)


def pool_options(rng, rank):
    taps = integers(rng, 2, (70, 24, 12)[rank - 1], rank)
    stride = [integers(rng, 1, 4) if coin(rng) else integers(rng, 1, 2 * k) for k in taps]
    padding = [integers(rng, 0, k // 2 + 1) % (k // 2 + 1) * coin(rng) for k in taps]
    return taps, tuple(stride), tuple(padding)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_averages(rank, device):
    for seed in range(25):
        rng = seeded(seed)
        taps, stride, padding = pool_options(rng, rank)
        layer = getattr(nl, f"AvgPool{rank}d")(taps, stride, padding, coin(rng), coin(rng))
        sizes = [k + integers(rng, 0, 2 * k) for k in taps]
        assert_matches_pytorch(layer, (2, integers(rng, 1, 4), *sizes), rng, device)


def assert_same_maxima(rank, options, batch, rng, device):
    """Values and gradients are PyTorch's, also where they are not finite."""
    torch = pytest.importorskip("torch")
    twin_input = torch.tensor(batch, requires_grad=True)
    expected = getattr(torch.nn, f"MaxPool{rank}d")(**options)(twin_input)
    upstream = rng.integers(1, 9, expected.shape).astype(batch.dtype)
    upstream.flat[0] = np.inf
    expected.backward(torch.tensor(upstream))

    x = nl.Tensor(to_device(batch, device), requires_grad=True)
    y = getattr(nl, f"MaxPool{rank}d")(**options)(x)
    y.backward(to_device(upstream, device))
    np.testing.assert_array_equal(y.numpy(), expected.detach().numpy())
    np.testing.assert_array_equal(to_host(x.grad), twin_input.grad.numpy())


@pytest.mark.parametrize("values", ["distinct", "ties", "NaN", "-inf"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_maxima(rank, values, device):
    for seed in range(15):
        rng = seeded(seed)
        taps, stride, padding = pool_options(rng, rank)
        if seed % 3 == 0:
            taps, padding = (3,) * rank, (seed % 2,) * rank
        dilation = integers(rng, 1, 3, rank)
        sizes = [d * k + integers(rng, 0, 2 * k) for k, d in zip(taps, dilation, strict=True)]
        batch = rng.standard_normal((2, 2, *sizes), (np.float32, np.float64)[seed % 2])
        if values == "ties":
            batch = batch.round().clip(-1, 1)
        elif values != "distinct":
            batch[rng.random(batch.shape) < {"NaN": 0.05, "-inf": 0.98}[values]] = float(values)
        options = {"kernel_size": taps, "stride": stride, "padding": padding, "dilation": dilation}
        assert_same_maxima(rank, options | {"ceil_mode": coin(rng)}, batch, rng, device)


def test_a_long_average_keeps_its_digits_and_its_nans_apart():
    signal = np.full((1, 1, 300_000), 0.1, np.float32)
    signal[..., 0], signal[..., 1] = np.nan, 1e30
    means = nl.AvgPool1d(100_000, 1)(signal).numpy()[0, 0]
    assert np.isnan(means[0])
    np.testing.assert_allclose(means[2:], 0.1, rtol=1e-6)


@pytest.mark.parametrize("kind", ["MaxPool2d", "AvgPool2d"])
def test_ceil_mode_takes_the_sizes_that_pytorch_takes(kind, rng):
    torch = pytest.importorskip("torch")
    for size, taps, stride, padding in np.ndindex(5, 6, 5, 3):
        if min(size, taps, stride) == 0 or 2 * padding > taps:
            continue
        layer = getattr(nl, kind)(taps, stride, padding, ceil_mode=True)
        twin = getattr(torch.nn, kind)(taps, stride, padding, ceil_mode=True)
        try:
            twin(torch.zeros(1, 1, size, size))
        except RuntimeError:
            with pytest.raises(ValueError, match="at least"):
                layer(np.zeros((1, 1, size, size)))
        else:
            assert_matches_pytorch(layer, (2, 3, size, size), rng, "cpu", twin=twin)


def test_an_overhanging_window_folds(rng):
    batch = rng.standard_normal((2, 3, 1, 1), np.float32)
    pools = nl.Sequential(nl.MaxPool2d(2, ceil_mode=True), nl.AvgPool2d(3, ceil_mode=True))
    assert_close(nl.fold(pools, (3, 1, 1))(batch), batch, 1e-6)


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    """With "in pieces", even a small image is too large to convolve at once."""
    if request.param == "in pieces":
        monkeypatch.setattr(piecewise, "_HOST_NUMBERS", 500)
        monkeypatch.setattr(piecewise, "_GPU_NUMBERS", 500)
    convolution._method_for.cache_clear()
    yield
    convolution._method_for.cache_clear()


@pytest.mark.parametrize("rank", [1, 2])
def test_random_long_convolutions(rank, pieces, device):
    for seed in range(30):
        rng = seeded(seed)
        groups, most = integers(rng, 1, 4), (60, 12)[rank - 1]
        taps, dilation = integers(rng, 1, most, rank), integers(rng, 1, 4, rank)
        stride = integers(rng, 1, most if coin(rng) else 3, rank)
        padding = integers(rng, 0, most if coin(rng) else 1, rank)
        room = 2 if seed % 3 == 0 else 3 * most
        sizes = [d * (k - 1) + integers(rng, 1, room) for k, d in zip(taps, dilation, strict=True)]
        inputs, outputs = (groups * each for each in integers(rng, 1, 3, 2))
        layer = getattr(nl, f"Conv{rank}d")(
            inputs, outputs, taps, stride, padding, dilation, groups
        )
        assert_matches_pytorch(layer, (integers(rng, 1, 4), inputs, *sizes), rng, device)
